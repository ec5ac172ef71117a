// Without this script the page still works: every attack is shown, in ranked order.
for (const tabs of document.querySelectorAll(".tabs")) {
  const buttons = [...tabs.children];
  const panels = tabs.parentElement.querySelectorAll(".panel");
  const open = (chosen) => buttons.forEach((button, i) => {
    button.setAttribute("aria-pressed", i === chosen);
    panels[i].hidden = i !== chosen;
  });
  buttons.forEach((button, i) => button.addEventListener("click", () => open(i)));
  tabs.hidden = false;
  open(0);
}

for (const button of document.querySelectorAll(".sortable thead button")) {
  const heading = button.closest("th");
  const body = heading.closest("table").tBodies[0];
  heading.addEventListener("click", () => {
    const was = heading.getAttribute("aria-sort");
    const descending = was ? was === "ascending" : heading.dataset.good === "1"; // the best first
    for (const other of heading.parentElement.children) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
    const key = (row) => row.cells[heading.cellIndex].dataset.sort;
    const order = (a, b) => (isNaN(a - b) ? a.localeCompare(b) : a - b) * (descending ? -1 : 1);
    const blanksLast = (a, b) => (a && b ? order(a, b) : !a - !b);
    body.append(...[...body.rows].sort((a, b) => blanksLast(key(a), key(b))));
  });
}
