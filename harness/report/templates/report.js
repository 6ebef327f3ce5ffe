{
  const table = document.querySelector("#cells");
  const rows = [...table.tBodies[0].rows];
  const filters = document.querySelector(".filters");
  const [search, status, shown] = filters.children;

  function matches(row, word) {
    const axes = row.dataset.axes.toLowerCase().split(" ");
    if (word.includes("=")) return axes.includes(word);
    const values = axes.map((axis) => axis.slice(axis.indexOf("=") + 1));
    return [row.textContent.toLowerCase(), ...values].some((text) => text.includes(word));
  }

  function filter() {
    const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
    for (const row of rows) {
      const wanted = !status.value || row.dataset.status === status.value;
      row.hidden = !(wanted && words.every((word) => matches(row, word)));
    }
    shown.value = `${rows.filter((row) => !row.hidden).length} of ${rows.length} cells`;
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
    getSelection().selectAllChildren(button.previousElementSibling);
    await navigator.clipboard?.writeText(button.previousElementSibling.textContent).catch(() => {});
  }

  let opener = null;
  function focusSheet() {
    const sheet = document.querySelector(".cell:target");
    document.querySelector("main").inert = Boolean(sheet);
    (sheet ?? opener)?.focus({ preventScroll: true });
    if (!sheet) opener = null;
  }

  filters.hidden = false;
  filters.addEventListener("input", filter);
  filter();
  for (const heading of table.tHead.rows[0].cells) heading.addEventListener("click", () => sort(heading));
  for (const button of document.querySelectorAll(".command button")) {
    button.hidden = false;
    button.addEventListener("click", () => copy(button));
  }
  addEventListener("click", (event) => (opener = event.target.closest('a[href^="#cell-"]') ?? opener));
  addEventListener("keydown", (event) => {
    if (event.key === "Escape" && document.querySelector(".cell:target")) location.hash = "close";
  });
  addEventListener("hashchange", focusSheet);
  addEventListener("load", focusSheet);
}
