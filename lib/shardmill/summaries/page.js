const [list, filter, order, fold, shown] =
  ["all", "filter", "order", "fold", "shown"].map((id) => document.getElementById(id));
const features = [...list.children];

filter.addEventListener("input", () => {
  const wanted = filter.value.toLowerCase();
  for (const each of features) each.hidden = !each.dataset.words.toLowerCase().includes(wanted);
  shown.textContent = wanted ? `${features.filter((each) => !each.hidden).length} of ${features.length}` : "";
});
order.addEventListener("change", () => {
  list.append(...[...features].sort((a, b) => b.dataset[order.value] - a.dataset[order.value]));
});
fold.addEventListener("click", () => {
  const visible = features.filter((each) => !each.hidden);
  const open = !visible.every((each) => each.open);
  for (const each of visible) each.open = open;
});
