// Tables sort by the first number in a cell. A third click restores the report's own order.
const UNITS = { ns: 1e-9, µs: 1e-6, ms: 1e-3, s: 1, min: 60, h: 3600, B: 1, kB: 1e3, MB: 1e6, GB: 1e9, TB: 1e12, k: 1e3, M: 1e6, G: 1e9, T: 1e12 };

function valueOf(cell) {
  const text = (cell?.firstChild?.textContent ?? "").replace("★", "").replaceAll("−", "-").trim();
  if (text.startsWith("∞")) return Infinity;
  const found = /^([-+]?[\d,]*\.?\d+(?:e[-+]?\d+)?)\s*([a-zA-Zµ]*)/.exec(text);
  return found ? Number(found[1].replaceAll(",", "")) * (UNITS[found[2]] ?? 1) : text;
}

// Cells without a number come last in both directions.
function compare(a, b, direction) {
  if (typeof a !== typeof b) return typeof a === "number" ? -1 : 1;
  return direction * (typeof a === "number" ? (a > b) - (a < b) : a.localeCompare(b));
}

for (const table of document.querySelectorAll("table:not(.prose)")) {
  const body = table.tBodies[0], original = [...body.rows], headings = [...table.tHead.rows[0].cells];
  headings.forEach((heading, column) => {
    const button = document.createElement("button");
    button.append(...heading.childNodes);
    heading.append(button);
    button.addEventListener("click", () => {
      const order = heading.ariaSort ? (heading.ariaSort === "ascending" ? "descending" : null) : "ascending";
      for (const other of headings) other.ariaSort = other === heading ? order : null;
      const direction = order === "ascending" ? 1 : -1;
      const sorted = original.filter(row => !row.matches(".group"))
        .sort((a, b) => compare(valueOf(a.cells[column]), valueOf(b.cells[column]), direction));
      body.replaceChildren(...(order ? sorted : original));
    });
  });
}

function unfoldTarget() {
  const target = document.getElementById(location.hash.slice(1));
  if (target instanceof HTMLDetailsElement) target.open = true;
}
addEventListener("hashchange", unfoldTarget);
unfoldTarget();
