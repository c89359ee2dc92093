// The report, the results of a search, and the details of the selected node.

const heading = (title, number) => element("h2", title, element("span.dim", ` ${digits(number)}`));
const place = (source) => Object.assign(element("span.dim.place", fileName(source)), { title: source });

/** The report leaves out an op's namespace, and names the module of a node that has no source. */
function isPart(node, op, source) {
  const where = node.source || (node.module ? `module ${node.module}` : "unknown");
  return where === source && `.${node.op}`.endsWith(`.${op}`);
}

/** `goTo(test)` shows the nodes that pass `test`. */
function reportView(report, goTo) {
  const { coverage, matches, misses, skipped } = report;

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
  const part = ({ op, source, nodes, traffic }) => button(
    "row",
    () => goTo((node) => isPart(node, op, source) && !matches[node.match]?.applied),
    element("span.title", element("b", op), place(source)),
    element("span", joined(bytes(traffic), count(nodes, "node"))),
  );
  const section = (title, items, list) => (items.length ? [heading(title, items.length), list] : []);

  return [
    element("h2", "Fused"),
    meter("Nodes", coverage.fused_nodes, coverage.nodes, digits),
    meter("Memory traffic", coverage.fused_traffic, coverage.traffic, bytes),
    ...section("Not searched", skipped, paged(skipped, (sentence) => element("p", sentence), 25)),
    ...section("Matches", matches, grouped(matches, (node, index) => node.match === index, (match) => (
      [swatch(match), match.summary, !match.applied && `Not fused: ${match.reason}`]
    ))),
    ...section("Near misses", misses, grouped(misses, (node, index) => node.misses.includes(index), (miss) => (
      [missBadge(), miss.reason]
    ))),
    ...section("Largest parts left", coverage.left, paged(coverage.left, part, 10)),
    element("p.dim", joined(`Process ${report.process}`, report.time)),
  ];
}

function meter(label, part, whole, format) {
  const figures = element("span.dim.place", `${format(part)} of ${format(whole)}`);
  const bar = element("div.meter", styled(element("div"), { width: percent(part, whole) }));
  return element("div.share", element("span.title", element("b", percent(part, whole)), label, figures), bar);
}

/** The nodes that hold every word of `query`. `stages` maps a side's name to its stage. */
function resultsView(query, stages, pick) {
  const words = query.toLowerCase().split(/\s+/);
  return Object.entries(stages).flatMap(([side, { nodes, report }]) => {
    const found = nodes.filter(({ name, op, value, module, source, line, match }) => {
      const family = report.matches[match]?.family;
      const text = joined(name, op, value, shortValue(value), module, fileName(source), line, family).toLowerCase();
      return words.every((word) => text.includes(word));
    });
    const row = (node) => button(
      "row",
      () => pick(node),
      element("span.title", element("b", node.op), place(node.source)),
      element("span", joined(node.name, node.module, node.value)),
    );
    const callsFirst = found.sort((a, b) => (a.kind === "parameter") - (b.kind === "parameter"));
    return [heading(side, found.length), paged(callsFirst, row, 20)];
  });
}

function detailsView(node, { matches, misses }, pick) {
  if (!node) return [element("p.dim", "Select a node to see its shapes, its source line and what became of it.")];
  const match = matches[node.match];
  const note = (mark, title, ...lines) => element(
    "div.note", element("span.title", mark, element("b", title)), ...lines.map((line) => line && element("p", line)),
  );
  const link = (other) => button("link", () => pick(other), other.name, element("span.dim", ` ${other.value}`));
  const links = (nodes) => nodes.length > 0 && paged(nodes, link, 6);
  const facts = {
    Name: node.name,
    Value: node.value,
    Module: node.module,
    Source: node.source,
    Inputs: links(node.inputs.filter((input) => input.kind !== "parameter")),
    Parameters: links(node.inputs.filter((input) => input.kind === "parameter")),
    "Used by": links(node.users),
    Arguments: node.kind === "call" && node.arguments,
  };
  return [
    element("h3", node.op),
    node.line && element("code", node.line),
    match && note(swatch(match), `${match.family}: ${match.applied ? "" : "not "}fused`, match.summary, match.reason),
    ...node.misses.map((index) => note(missBadge(), `${misses[index].family}: near miss`, misses[index].reason)),
    element("dl", ...Object.entries(facts).flatMap(([name, fact]) => (
      fact ? [element("dt", name), element("dd", fact)] : []
    ))),
  ].filter(Boolean);
}
