// The search reads a dash before a word as "without", and so would never find an option.
document.querySelector(".md-search__input").addEventListener("input", ({ target }) => {
  target.value = target.value.replace(/(^|\s)-+/g, "$1");
});
