// One look for every plot, over Plotly.

/** Okabe and Ito's palette, as in the reports. It survives colour blindness. */
export const COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a6bb8", "#8a6d3b", "#5c7080", "#a6b03a"];
export const SYMBOLS = ["circle", "square", "diamond", "triangle-up", "triangle-down", "cross"];

export const tone = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

export function faded(hex, opacity) {
  return `rgba(${[1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16))},${opacity})`;
}

/** Plotly reads some HTML in its labels, and `%{` in hover text. */
export const asText = (text) => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;").replaceAll("%{", "% {");

export function axis(title, more = {}) {
  const line = tone("line");
  return {
    title: { text: asText(title), standoff: 8, font: { color: tone("muted"), size: 12 } },
    gridcolor: faded(line, 0.6),
    linecolor: line,
    zeroline: false,
    automargin: true,
    fixedrange: true,
    tickformat: ",~g",
    ...more,
  };
}

/** A logarithmic axis over these values, with ticks that read as plain numbers. */
export function logAxis(title, values, more = {}) {
  const known = values.filter((each) => each > 0);
  const [low, high] = [Math.log10(Math.min(...known)), Math.log10(Math.max(...known))];
  const marks = high - low > 3 ? [1] : high - low > 1.6 ? [1, 3] : high - low > 0.7 ? [1, 2, 5] : [1, 1.5, 2, 3, 5, 7];
  const powers = Array.from({ length: Math.ceil(high) - Math.floor(low) + 1 }, (_, at) => 10 ** (Math.floor(low) + at));
  const tickvals = powers.flatMap((power) => marks.map((mark) => mark * power));
  const margin = 0.04 * (high - low) + 0.01;
  return axis(title, { type: "log", tickvals, tickformat: ",~r", range: [low - margin, high + margin], ...more });
}

/** The area between each figure's low and high ends. */
export function bandTrace(xs, figures, colour) {
  return {
    x: [...xs, ...xs.toReversed()],
    y: [...figures.map((each) => each.high), ...figures.map((each) => each.low).reverse()],
    fill: "toself",
    fillcolor: faded(colour, 0.12),
    mode: "lines",
    line: { width: 0 },
    hoverinfo: "skip",
    showlegend: false,
  };
}

const resizing = new ResizeObserver((entries) => {
  for (const { target, contentRect } of entries) {
    if (target.data && contentRect.width && target.layout.width !== target.clientWidth) Plotly.relayout(target, { width: target.clientWidth });
  }
});

export function draw(node, traces, layout, description) {
  node.setAttribute("role", "img");
  node.setAttribute("aria-label", description);
  resizing.observe(node);
  const look = {
    width: node.clientWidth || undefined,
    height: node.clientHeight || undefined,
    margin: { l: 56, r: 12, t: 10, b: 44 },
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: tone("muted") },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    hovermode: "closest",
    hoverlabel: { bgcolor: tone("card"), bordercolor: tone("line"), font: { color: tone("ink") }, align: "left" },
    showlegend: false,
    legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom", font: { color: tone("ink") } },
  };
  return Plotly.react(node, traces, { ...look, ...layout }, { displayModeBar: false });
}
