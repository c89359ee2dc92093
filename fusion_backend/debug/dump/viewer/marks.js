// How a match looks: a hue for its family, and a border that says whether it was applied.

const HUES = new Map([["linear", 255], ["attention", 305], ["conv_norm", 150], ["vae", 5], ["planar_flow", 65]]);
const SPARE_HUES = [200, 110, 35, 335, 175, 280];

/** Users' families take the spare hues as they appear, and keep them from graph to graph. */
function hue(family) {
  if (!HUES.has(family)) HUES.set(family, SPARE_HUES[HUES.size % SPARE_HUES.length]);
  return HUES.get(family);
}

/** Gives `target` the look of a match. */
function marked(target, match) {
  target.classList.add(match.applied ? "fused" : "declined");
  return styled(target, { "--hue": hue(match.family) });
}

const swatch = (match) => marked(element("span.swatch"), match);
const missBadge = () => element("span.miss", "!");

function legend({ matches }) {
  const families = [...new Set(matches.map((match) => match.family))];
  return [
    ...families.map((family) => element("span", swatch({ family, applied: true }), family)),
    element("span", element("span.swatch.declined.neutral"), "matched, not fused"),
    element("span", missBadge(), "near miss"),
    element("span", element("span.swatch"), "no match"),
    element("span", element("span.swatch.dead"), "dead"),
    element("span", element("span.swatch.terminal"), "input or output"),
  ];
}
