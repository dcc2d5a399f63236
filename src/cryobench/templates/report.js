const make = (tag, properties = {}, ...children) => {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
};

// The first click on a column's name puts its best on top. Cells with no value go last either way.
function sortBy(head) {
  const body = head.closest("table").tBodies[0];
  const before = head.getAttribute("aria-sort");
  const rising = before ? before === "descending" : head.dataset.best !== "highest";
  const size = head.dataset.best === "zero" ? Math.abs : Number;
  const key = (row) => {
    const cell = row.cells[head.cellIndex];
    return cell.dataset.value ?? cell.textContent.replace("†", "");
  };
  const compare = (a, b) => {
    if (a === "" || b === "") return (a === "") - (b === "");
    const order = isNaN(a - b) ? a.localeCompare(b, "en", { numeric: true }) : size(a) - size(b);
    return rising ? order : -order;
  };
  body.append(...[...body.rows].sort((a, b) => compare(key(a), key(b))));
  for (const other of head.parentElement.cells) other.removeAttribute("aria-sort");
  head.setAttribute("aria-sort", rising ? "ascending" : "descending");
}

// For each example of a dataset: its tiles, and each model's tile, prediction, errors and score.
const picturesIn = (examples) => (examples.pictures ??= JSON.parse(examples.querySelector("script").textContent));

function showModel(example, { tiles, models }, model) {
  const [tile, prediction, errors, score] = models[model];
  const [image, labels] = tiles[tile];
  for (const [kind, src] of Object.entries({ image, labels, prediction, errors })) {
    Object.assign(example.querySelector(`.${kind} img`), { src, alt: `${kind} of ${tile}` });
  }
  example.querySelector("h4 .tile").textContent = tile;
  example.querySelector("h4 .model").textContent = model;
  for (const ranked of example.querySelectorAll("h4 .ranked")) ranked.hidden = ranked.dataset.by === model;
  example.querySelector(".errors figcaption").textContent = `errors; mIoU ${score}`;
}

for (const examples of document.querySelectorAll(".examples")) {
  const select = examples.querySelector("select");
  // A browser that restores the choice would show it over another model's pictures.
  select.autocomplete = "off";
  select.addEventListener("change", () => {
    examples.querySelectorAll(".example").forEach((example, place) => {
      showModel(example, picturesIn(examples)[place], select.value);
    });
  });
}

// The picture that was clicked is shown large. The others stay below it, to flip between.
function enlarge(figure) {
  const dialog = document.getElementById("enlarged");
  if (!dialog.contains(figure)) {
    const example = figure.closest(".example");
    const copy = example.cloneNode(true);
    if (!copy.querySelector(".legend")) copy.append(example.parentElement.querySelector(".legend").cloneNode(true));
    copy.querySelector(".strip").before(make("figure"));
    dialog.querySelector("div").replaceChildren(copy);
    dialog.showModal();
    dialog.querySelector(`.${figure.className} button`).focus({ preventScroll: true });
  }
  const large = [...figure.querySelectorAll("img, figcaption")].map((part) => part.cloneNode(true));
  dialog.querySelector(".example > figure").replaceChildren(...large);
}

async function copyCommand(button) {
  const code = button.parentElement.querySelector("code");
  getSelection().selectAllChildren(code);
  // Where the clipboard is closed to the page, the command stays selected.
  await navigator.clipboard?.writeText(code.textContent).then(() => (button.textContent = "Copied"), () => {});
}

function openAll(button) {
  const open = document.body.classList.toggle("all-open");
  for (const details of document.querySelectorAll("details")) {
    if (open) details.wasOpen = details.open;
    details.open = open || details.wasOpen;
  }
  button.textContent = open ? "Close them again" : "Open all sections";
}

addEventListener("click", ({ target }) => {
  const button = target.closest("button");
  if (target.matches("dialog")) target.close();
  else if (button?.matches("th button")) sortBy(button.parentElement);
  else if (button?.matches(".strip button")) enlarge(button.parentElement);
  else if (button?.matches(".copy")) copyCommand(button);
  else if (button?.matches("#open-all")) openAll(button);
});
