// A click on a column's name sorts by it. Cells with no value go last either way.
for (const button of document.querySelectorAll("th button")) {
  button.addEventListener("click", () => {
    const head = button.parentElement;
    const body = head.closest("table").tBodies[0];
    const isText = head.classList.contains("text");
    const before = head.getAttribute("aria-sort");
    const rising = before ? before === "descending" : isText;
    const key = (row) => {
      const cell = row.cells[head.cellIndex];
      return cell.dataset.value ?? cell.textContent;
    };
    const compare = (a, b) => {
      if (a === "" || b === "") return (a === "") - (b === "");
      const order = isNaN(a - b) ? a.localeCompare(b, "en", { numeric: true }) : a - b;
      return rising ? order : -order;
    };
    body.append(...[...body.rows].sort((a, b) => compare(key(a), key(b))));
    for (const other of head.parentElement.cells) other.removeAttribute("aria-sort");
    head.setAttribute("aria-sort", rising ? "ascending" : "descending");
  });
}

// A printout must not lose a warning.
addEventListener("beforeprint", () => {
  for (const details of document.querySelectorAll(".notice details")) details.open = true;
});
