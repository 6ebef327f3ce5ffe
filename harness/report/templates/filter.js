// The table's filter reads `backend=a and block_size=48,128; or padding!=none`, and plain words.
// A row's `settings` has its value for each key. Its `text` is what it shows, where plain words are sought.

function tidy(text) {
  return text.toLowerCase().replace(/\s+/g, " ").replace(/ ?(!=|[=,<>]) ?/g, "$1").trim();
}

function escaped(text) {
  return text.replace(/[^\w]/g, "\\$&");
}

// A word may be the start of a shown word or of the id, but a number has to stand alone.
function hasWords({ text, settings }, words) {
  return words.split(/[ ;]+|,(?!\d{3}\b)/).every((word) => {
    if (["", "and"].includes(word) || (word.includes("-") && settings.get("id").startsWith(word))) return true;
    const end = /\d$/.test(word) ? "(?![.,]?\\d)" : "";
    return new RegExp(`(?<![a-z0-9]|\\d[.,])${escaped(word)}${end}`).test(text);
  });
}

// A value may hold spaces and commas, so where it ends and plain words begin depends on the row.
function meets({ key, negated, rest }, fact) {
  if (!key) return hasWords(fact, rest);
  const words = rest.split(" ");
  const value = fact.settings.get(key);
  const spellings = [value, value.replace(/ \(vllm [^()]*\)$/, "")]; // An interpreter, with or without its version.
  const isListed = (last) => spellings.some((each) => `,${words.slice(0, last + 1).join(" ")},`.includes(`,${each},`));
  const ends = [...words.keys()].filter(isListed);
  const hasRest = (last) => hasWords(fact, words.slice(last + 1).join(" "));
  return negated ? !ends.length && hasRest(0) : ends.some(hasRest);
}

// Returns alternatives, each a list of clauses that must all hold. A filter with a problem matches nothing.
function parseFilter(query, facts) {
  const keys = [...facts[0].settings.keys()];
  const text = tidy(query).replace(/[.;,]$/, "").replaceAll("==", "=");
  for (const [whole, key, operator] of text.matchAll(/([\w.-]+)(!=|[=<>])/g)) {
    if (keys.includes(key) && "<>".includes(operator)) {
      return { alternatives: [], problem: `Use = or != with a list of values. ${valuesOf([{ key }], facts)}` };
    }
    const inValue = ({ settings }) => [...settings.values()].some((value) => value.includes(whole));
    if (!keys.includes(key) && !facts.some(inValue)) {
      return { alternatives: [], problem: `No key is called ${key}. There are: ${keys.join(", ")}.` };
    }
  }
  const anyKey = keys.map(escaped).join("|");
  const parseClause = (clause) => {
    const [, key, operator, rest] = clause.match(new RegExp(`^(${anyKey})(!?=)(.*)$`)) ?? [];
    return { key, negated: operator === "!=", rest: rest ?? clause };
  };
  const beforeKey = new RegExp(`[ ,;]+(?=(?:${anyKey})!?=)`);
  return { alternatives: text.split(/[;,]? ?\bor /).map((each) => each.split(beforeKey).map(parseClause)) };
}

function valuesOf(clauses, facts) {
  const keys = new Set(clauses.map(({ key }) => key).filter((key) => key && key !== "id"));
  const values = (key) => [...new Set(facts.map(({ settings }) => settings.get(key)))].join(", ");
  return [...keys].map((key) => `${key} has ${values(key)}.`).join(" ");
}
