// The table's filter reads what the page itself writes: `backend=a and block_size=48,128; or padding=align`.
// `settings` has a row's value for each key. `text` is what the row shows, and all that plain words are sought in.

function hasWords(text, words) {
  return words.split(" ").every((word) => word === "and" || text.includes(word));
}

// A value may hold spaces and commas, so where it ends and plain words begin depends on the row.
function meets(clause, settings, text) {
  const [, key, rest] = clause.match(/^([\w.-]+)=(.*)$/) ?? [];
  if (!settings.has(key)) return hasWords(text, clause);
  const words = rest.split(" ");
  const value = settings.get(key);
  const spellings = [value, value.replace(/ \(vllm [^()]*\)$/, "")]; // An interpreter, with or without its version.
  return words.some((_, last) => {
    const listed = `,${words.slice(0, last + 1).join(" ")},`;
    const isListed = spellings.some((spelling) => listed.includes(`,${spelling},`));
    return isListed && hasWords(text, words.slice(last + 1).join(" "));
  });
}

function tidy(text) {
  return text.toLowerCase().replace(/\s+/g, " ").replace(/ ?([=,]) ?/g, "$1").trim();
}

// Alternatives, each a list of clauses that must all hold.
function parseFilter(query, keys) {
  const beforeKey = new RegExp(` (?=(?:${keys.map((key) => key.replace(/\W/g, "\\$&")).join("|")})=)`);
  const alternatives = tidy(query).replace(/[.;,]$/, "").split(/;? or /);
  return alternatives.map((alternative) => alternative.split(beforeKey));
}
