// Every text was computed with the report. This only chooses which to show.
for (const explorer of document.querySelectorAll(".explorer")) {
  const steps = JSON.parse(explorer.querySelector("script").textContent);
  const slider = explorer.querySelector("input");
  const show = () => {
    const step = steps[slider.value];
    slider.setAttribute("aria-valuetext", step.rate);
    for (const field of explorer.querySelectorAll("[data-field]")) field.textContent = step[field.dataset.field];
    explorer.querySelectorAll(".chosen tbody tr").forEach((row, part) => {
      const [deferred, risk] = row.querySelectorAll("span");
      [deferred.textContent, risk.textContent, row.querySelectorAll("small")[1].textContent] = step.cells[part];
    });
  };
  slider.addEventListener("input", show);
  explorer.querySelector(".slider").hidden = false;
  show();
}
