// The report, the details of the selected node, and the matches' row programs.

const heading = (title, number) => element("h2", title, element("span.dim", ` ${digits(number)}`));
const place = (source) => Object.assign(element("span.dim.place", fileName(source)), { title: source });
const brief = (text) => text.replace(/(?<= at )(?:[A-Z]:)?[\\/][^\s:]*[\\/](?=[^\\/\s]+:\d)/g, ""); // without folders
const note = (mark, title, ...lines) => element(
  "div.note", element("span.title", mark, element("b", title)), ...lines.map((line) => line && element("p", line)),
);

/** The report leaves out an op's namespace, and names the module of a node that has no source. */
function isPart(node, op, source) {
  const where = node.source || (node.module ? `module ${node.module}` : "unknown");
  return where === source && `.${node.op}`.endsWith(`.${op}`);
}

/** `goTo(test)` shows the nodes that pass `test`. */
function reportView(report, goTo) {
  const { coverage, matches, misses, skipped, graph_breaks: breaks = [] } = report;

  // Equal items share a row, and each click goes to the next of them.
  const grouped = (items, holds, describe) => {
    const groups = Map.groupBy(items.keys(), (index) => JSON.stringify(items[index]));
    return paged([...groups.values()], (indices) => {
      const item = items[indices[0]];
      const [mark, ...lines] = describe(item);
      const times = element("span.dim", indices.length > 1 && `× ${digits(indices.length)}`);
      let clicks = 0;
      const next = () => {
        const at = clicks++ % indices.length;
        if (indices.length > 1) times.textContent = `${digits(at + 1)} of ${digits(indices.length)}`;
        goTo((node) => holds(node, indices[at]));
      };
      const title = element("span.title", mark, element("b", item.family), times, place(item.source));
      return button("row", next, title, ...lines.map((line) => line && element("span", line)));
    }, 25);
  };
  const part = ({ op, source, nodes, traffic, reason }) => button(
    "row",
    () => goTo((node) => isPart(node, op, source) && (reason ? node.reason : !matches[node.match]?.applied)),
    element("span.title", element("b", op), place(source)),
    element("span", joined(bytes(traffic), count(nodes, "node"))),
    reason && element("span", brief(reason)),
  );
  const graphBreak = ({ source, reason, cure }) => element(
    "div.note",
    element("span.title", element("b", "The graph ends here"), place(source)),
    element("p", reason),
    cure && element("p", `Cure: ${cure}`),
  );
  const section = (title, items, list) => (items.length ? [heading(title, items.length), list] : []);

  return [
    element("h2", "Fused"),
    meter("Nodes", coverage.fused_nodes, coverage.nodes, digits),
    meter("Memory traffic", coverage.fused_traffic, coverage.traffic, bytes),
    ...section("Graph break", breaks, paged(breaks, graphBreak, 25)),
    ...section("Not searched", skipped, paged(skipped, (sentence) => element("p", brief(sentence)), 25)),
    ...section("Matches", matches, grouped(matches, (node, index) => node.match === index, (match) => (
      [swatch(match), match.summary, !match.applied && `Not fused: ${match.reason}`,
        ...(match.ends ?? []).map((text) => `Ends at ${text}`)]
    ))),
    ...section("Near misses", misses, grouped(misses, (node, index) => node.misses.includes(index), (miss) => (
      [missBadge(), miss.reason]
    ))),
    ...section("Left, largest first", coverage.left, paged(coverage.left, part, 10)),
    element("p.dim", joined(`Process ${report.process}`, report.time)),
  ];
}

function meter(label, part, whole, format) {
  const figures = element("span.dim.place", `${format(part)} of ${format(whole)}`);
  const bar = element("div.meter", styled(element("div"), { width: percent(part, whole) }));
  return element("div.share", element("span.title", element("b", percent(part, whole)), label, figures), bar);
}

/** `onProgram` shows the match's IR, and is null if it has none. */
function detailsView(node, { matches, misses }, pick, onProgram) {
  if (!node) return [element("p.dim", "Select a node to see its shapes, its source line and what became of it.")];
  const match = matches[node.match];
  const verdict = match && `${match.family}: ${match.applied ? "" : "not "}fused`;
  const near = node.misses.map((index) => misses[index]).filter((miss) => !node.reason?.includes(miss.reason));
  const link = (other) => button(
    "link", () => pick(other), readableName(other), element("span.dim", ` ${other.value}`),
  );
  const links = (nodes) => nodes.length > 0 && paged(nodes, link, 6);
  const facts = {
    Name: node.kind === "call" && node.name,
    Value: node.value,
    Module: node.module,
    Source: node.source,
    Inputs: links(node.inputs.filter((input) => input.kind !== "parameter")),
    Parameters: links(node.inputs.filter((input) => input.kind === "parameter")),
    "Used by": links(node.users),
    Arguments: node.kind === "call" && renamed(node.arguments ?? "", node.inputs),
  };
  return [
    element("h3", node.op),
    node.line && element("code", node.line),
    node.dead && note(element("span.swatch.dead"), "Dead", "Nothing needs its values, so it does not run."),
    node.reason && note(element("span.swatch"), "Not fused", brief(node.reason)),
    match && note(swatch(match), verdict, match.summary, !node.reason && match.reason),
    onProgram && button("link", onProgram, "Show its IR"),
    ...near.map((miss) => note(missBadge(), `${miss.family}: near miss`, miss.reason)),
    element("dl", ...Object.entries(facts).flatMap(([name, fact]) => (
      fact ? [element("dt", name), element("dd", fact)] : []
    ))),
  ].filter(Boolean);
}

/** The row program of each match that has one, with that of the match `current` marked. */
function programsView(programs, { matches }, current, goTo) {
  const shown = Object.entries(programs).map(([key, text]) => {
    const match = matches[key];
    const title = element("span.title", swatch(match), element("b", match.family), match.summary, place(match.source));
    return element(
      Number(key) === current ? "div.current" : "div",
      button("row", () => goTo((node) => node.match === Number(key)), title),
      element("pre", ...text.split("\n").map((line) => element("div", line))),
    );
  });
  return shown.length ? shown : [element("p.dim", "This graph has no row program.")];
}
