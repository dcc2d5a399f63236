// A browser shrinks every page until the widest table fits, and repeats no heading that is a button.
// So each table is printed from plain copies, in blocks of columns that each name their rows.
// In pixels: A4 less its margins, which is narrower than Letter.
const PAPER_WIDTH = 680;
const MOST_NAMING_COLUMNS = 3;

// The places of each block's columns. Those that name a row are in all of them.
function blocksOf(heads) {
  const texts = heads.filter((head) => head.matches(".text")).slice(0, MOST_NAMING_COLUMNS);
  const naming = heads.filter((head, place) => !place || texts.includes(head) || head.textContent === "seed");
  const blocks = [[...naming]];
  for (const head of heads.filter((own) => !naming.includes(own))) {
    const width = [...blocks.at(-1), head].reduce((sum, own) => sum + own.offsetWidth, 0);
    if (width > PAPER_WIDTH && blocks.at(-1).length > naming.length) blocks.push([...naming]);
    blocks.at(-1).push(head);
  }
  return blocks.map((block) => block.map((head) => head.cellIndex).sort((a, b) => a - b));
}

addEventListener("beforeprint", () => {
  // A printout must not lose a caution.
  for (const details of document.querySelectorAll(".notice details")) details.open = true;
  for (const old of document.querySelectorAll(".printed")) old.remove();
  for (const wide of document.querySelectorAll(".wide:not(details:not([open]) *)")) {
    const printed = Object.assign(document.createElement("div"), { className: "printed" });
    const table = printed.appendChild(wide.firstElementChild.cloneNode(true));
    for (const button of table.querySelectorAll("button")) button.replaceWith(button.textContent);
    for (const cell of table.querySelectorAll("td")) if (cell.textContent.length > 32) cell.classList.add("prose");
    table.style.width = "min-content";
    wide.after(printed);
    const blocks = blocksOf([...table.rows[0].cells]);
    table.style.width = "";
    const copies = blocks.map((block) => {
      const copy = table.cloneNode(true);
      for (const row of copy.rows) row.replaceChildren(...block.map((place) => row.cells[place]));
      return copy;
    });
    printed.replaceChildren(...copies);
  }
});

addEventListener("afterprint", () => document.querySelectorAll(".printed").forEach((own) => own.remove()));
