{
  const table = document.querySelector("#cells");
  const rows = [...table.tBodies[0].rows];
  const filters = document.querySelector(".filters");
  const [search, status, shown] = filters.children;
  const facts = rows.map((row) => ({
    row,
    settings: new Map(Object.entries(JSON.parse(row.dataset.settings)).map(([key, value]) => [tidy(key), tidy(value)])),
    text: shownText(row),
  }));

  function shownText(row) {
    const copy = row.cloneNode(true);
    copy.querySelector(".id").remove(); // Its hash would match any short number.
    return tidy([...copy.cells].map((cell) => cell.textContent).join(" "));
  }

  function filter() {
    const { alternatives, problem } = parseFilter(search.value, facts);
    for (const fact of facts) {
      const matches = alternatives.some((clauses) => clauses.every((clause) => meets(clause, fact)));
      fact.row.hidden = !matches || !["", fact.settings.get("status")].includes(status.value);
    }
    const visible = rows.filter((row) => !row.hidden).length;
    const hint = problem ?? (visible ? "" : valuesOf(alternatives.flat(), facts));
    shown.value = `${visible} of ${rows.length} cells${hint && ". "}${hint}`;
  }

  // The filter is part of the history entry, so Back and a reload bring back both its words and its rows.
  function setFilter(words, standing) {
    search.value = words;
    status.value = standing;
    filter();
    history.replaceState({ words, standing }, "");
  }

  function restoreFilter() {
    setFilter(history.state?.words ?? search.value, history.state?.standing ?? status.value);
  }

  function followFilterLink(event, link) {
    event.preventDefault();
    history.pushState(null, "", link.hash);
    setFilter(link.dataset.filter, "");
    document.querySelector(link.hash).scrollIntoView();
    search.focus({ preventScroll: true });
  }

  function sort(heading) {
    const sign = heading.ariaSort === "ascending" ? -1 : 1;
    for (const other of heading.parentNode.cells) other.ariaSort = null;
    heading.ariaSort = sign > 0 ? "ascending" : "descending";
    rows.sort((...pair) => {
      const [a, b] = pair.map((row) => row.cells[heading.cellIndex]);
      const [x, y] = [a.dataset.value, b.dataset.value];
      if (x === undefined) return sign * a.textContent.localeCompare(b.textContent, "en", { numeric: true });
      if (x === "" || y === "") return (x === "") - (y === "");
      return sign * (Number(x.replace("inf", "Infinity")) - Number(y.replace("inf", "Infinity")));
    });
    table.tBodies[0].append(...rows);
  }

  async function copy(button) {
    const command = button.previousElementSibling;
    getSelection().selectAllChildren(command);
    try {
      await navigator.clipboard.writeText(command.textContent);
      button.textContent = "Copied";
    } catch {
      button.textContent = "Selected"; // A page served without TLS has no clipboard.
    }
    setTimeout(() => (button.textContent = "Copy"), 3000);
  }

  // An id ends in a hash that changes with the code, so a link from another run may mean a cell of this one.
  function noticeUnknownCell(isUnknown) {
    const notice = document.querySelector(".notice");
    notice.hidden = !isUnknown;
    if (!isUnknown) return;
    const withoutHash = (link) => link.slice(0, link.lastIndexOf("-"));
    const links = rows.map((row) => row.querySelector("a"));
    const alike = links.filter((link) => withoutHash(link.hash) === withoutHash(location.hash)).slice(0, 4);
    notice.querySelector("code").textContent = location.hash.slice("#cell-".length);
    const offer = notice.querySelector("span");
    offer.replaceChildren(alike.length ? "It has, with another hash:" : "");
    for (const link of alike) offer.append(" ", link.cloneNode(true));
  }

  let opener = null;
  function showTarget() {
    const sheet = document.querySelector(".cell:target");
    document.querySelector("main").inert = Boolean(sheet);
    noticeUnknownCell(!sheet && location.hash.startsWith("#cell-"));
    (sheet ?? opener)?.focus({ preventScroll: true });
    if (!sheet) opener = null;
  }

  filters.hidden = false;
  filters.addEventListener("input", () => setFilter(search.value, status.value));
  restoreFilter();
  for (const heading of table.tHead.rows[0].cells) heading.addEventListener("click", () => sort(heading));
  for (const button of document.querySelectorAll(".command button")) {
    button.hidden = false;
    button.addEventListener("click", () => copy(button));
  }
  for (const frame of document.querySelectorAll(".scroll:has(.heatmap)")) {
    const worst = frame.querySelector(".tile.regression") ?? frame.querySelector(".tile.error, .tile.inconclusive");
    if (worst) frame.scrollLeft = worst.getBoundingClientRect().right - frame.getBoundingClientRect().right;
  }
  addEventListener("click", (event) => {
    const link = event.target.closest("a");
    if (link?.dataset.filter) followFilterLink(event, link);
    else if (link?.matches('main [href^="#cell-"]')) opener = link;
  });
  addEventListener("keydown", (event) => {
    if (event.key === "Escape" && location.hash.startsWith("#cell-")) location.hash = "close";
  });
  addEventListener("popstate", restoreFilter);
  addEventListener("hashchange", showTarget);
  addEventListener("load", showTarget);
}
