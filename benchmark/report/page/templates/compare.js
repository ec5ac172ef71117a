// Looks up the differences that pairs.py worked out. Names are only ever set as text.
function element(tag, text = "", ...children) {
  const made = document.createElement(tag);
  made.append(text, ...children);
  return made;
}

function comparison(title, tables, a, b) {
  const sign = a < b ? 1 : -1;
  const signed = (number) => (number > 0 ? "+" : "") + number.toFixed(1);
  const sides = tables.reduce((most, table) => (table.sides.length > most.length ? table.sides : most), []);
  const headings = [title, "result", ...sides.flatMap((side) => [`${side}, A − B`, "A", "B"])];
  const body = element("tbody");
  for (const table of tables) {
    const line = body.appendChild(element("tr", element("th", element("span", table.name))));
    const [outcome, ...gaps] = table.pairs[`${Math.min(a, b)} ${Math.max(a, b)}`] ?? [];
    const result = line.appendChild(element("td", ["B is ahead", "tied", "A is ahead"][sign * outcome + 1] ?? "no pair"));
    result.className = outcome ? "clear" : "";
    for (const side of sides) {
      const place = table.sides.indexOf(side);
      const [gap, ...limits] = (gaps[place] ?? []).map((number) => sign * number);
      const interval = element("small", limits.sort((x, y) => x - y).map(signed).join(" to "));
      line.append(element("td", gap === undefined ? "" : element("b", signed(gap)), interval));
      line.append(...[a, b].map((method) => element("td", table.own[method]?.[place] ?? "")));
    }
  }
  const made = element("table", element("thead", element("tr", ...headings.map((text) => element("th", text)))), body);
  made.className = "ranking";
  return made;
}

for (const card of document.querySelectorAll(".compare")) {
  const { methods, tables, targets } = JSON.parse(card.dataset.pairs);
  const choices = [...card.querySelectorAll("select")];
  const address = `#${card.closest(".panel").id}?`;
  for (const choice of choices) choice.append(...methods.map((name) => new Option(name, name)));

  const show = () => {
    const asked = new URLSearchParams(location.hash.startsWith(address) ? location.hash.slice(address.length) : "");
    const a = Math.max(methods.indexOf(asked.get("a") ?? card.dataset.first), 0);
    const b = methods.includes(asked.get("b")) ? methods.indexOf(asked.get("b")) : a ? 0 : Math.min(1, methods.length - 1);
    [choices[0].selectedIndex, choices[1].selectedIndex] = [a, b];
    const parts = [comparison("attack", tables, a, b), ...(targets.length ? [comparison("target", targets, a, b)] : [])];
    card.querySelector(".scroll").replaceChildren(...(a === b ? ["Choose two different methods."] : parts));
  };
  card.addEventListener("change", () => {
    history.replaceState(null, "", address + new URLSearchParams({ a: choices[0].value, b: choices[1].value }));
    show();
  });
  addEventListener("hashchange", () => location.hash.startsWith(address) && show());
  show();
}
