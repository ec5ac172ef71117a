// Without scripts, every tab is shown, one below the other.

// A panel's id is a path such as suite/attacks/ledits. Among siblings, the one on the address's path is open, or else the first.
function openTabs() {
  const path = location.hash.slice(1).split("?")[0] + "/";
  for (const parent of new Set([...document.querySelectorAll(".panel")].map((panel) => panel.parentElement))) {
    const panels = [...parent.querySelectorAll(":scope > .panel")];
    const open = panels.find((panel) => path.startsWith(panel.id + "/")) ?? panels[0];
    for (const panel of panels) panel.classList.toggle("closed", panel !== open);
    for (const tab of parent.querySelectorAll(":scope > .tabs a")) tab.ariaCurrent = tab.hash === `#${open.id}`;
  }
}
addEventListener("hashchange", openTabs);
openTabs();

for (const tab of document.querySelectorAll(".tabs a")) {
  tab.addEventListener("click", (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault(); // following the link would scroll the tabs away
    history.pushState(null, "", tab.hash);
    openTabs();
  });
}

// The first column sorts by the order in which the rows came, which is their rank.
for (const table of document.querySelectorAll(".sortable")) {
  const ranked = [...table.tBodies[0].rows];
  for (const button of table.querySelectorAll("thead button")) {
    const heading = button.closest("th");
    button.addEventListener("click", () => {
      const was = heading.ariaSort;
      const descending = was ? was === "ascending" : heading.dataset.good === "1"; // the best first
      for (const other of heading.parentElement.children) other.ariaSort = null;
      heading.ariaSort = descending ? "descending" : "ascending";
      const number = (row) => parseFloat(row.cells[heading.cellIndex].firstChild?.textContent.replaceAll(",", ""));
      const key = heading.cellIndex ? number : (row) => ranked.indexOf(row);
      const order = (a, b) => isNaN(a) - isNaN(b) || (a - b) * (descending ? -1 : 1) || 0; // blanks last
      table.tBodies[0].append(...[...ranked].sort((a, b) => order(key(a), key(b))));
    });
  }
}

addEventListener("beforeprint", () => document.querySelectorAll("details.printed").forEach((each) => (each.open = true)));

