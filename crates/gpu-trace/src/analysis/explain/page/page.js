"use strict";

for (const heading of document.querySelectorAll("th")) {
  heading.addEventListener("click", () => {
    // Figures sort largest first, and words from A. A second click reverses the order.
    const isText = heading.classList.contains("words");
    const ascending = heading.ariaSort ? heading.ariaSort === "descending" : isText;
    for (const other of heading.parentElement.cells) other.ariaSort = null;
    heading.ariaSort = ascending ? "ascending" : "descending";

    const compare = (a, b) =>
      isText
        ? a.textContent.localeCompare(b.textContent, undefined, { numeric: true })
        : a.dataset.value - b.dataset.value;
    const cell = (row) => row.cells[heading.cellIndex];
    const body = heading.closest("table").tBodies[0];
    body.append(...[...body.rows].sort((a, b) => compare(cell(a), cell(b)) * (ascending ? 1 : -1)));
  });
}

const chart = document.getElementById("chart");
if (chart) {
  const [plot, output] = ["svg", "output"].map((tag) => chart.querySelector(tag));
  const readouts = chart.dataset.readouts.split(";");
  plot.addEventListener("pointermove", ({ clientX, clientY }) => {
    const { x } = new DOMPoint(clientX, clientY).matrixTransform(plot.getScreenCTM().inverse());
    const share = (x - chart.dataset.from) / (chart.dataset.to - chart.dataset.from);
    output.value = readouts[Math.ceil(share * (readouts.length - 1))] ?? "";
  });
  plot.addEventListener("pointerleave", () => (output.value = ""));
}
