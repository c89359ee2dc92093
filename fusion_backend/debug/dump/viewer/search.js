// Finds nodes in all graphs of the dump.

const opName = (node) => node.op.split(".").at(-1).toLowerCase();

/** 0 for the op of that name, 1 for an op with such a word in its name, 2 for any other call, and 3 for the rest. */
function rank(node, words) {
  if (node.kind !== "call") return 3;
  if (words.some((word) => word === opName(node) || word === node.op.toLowerCase())) return 0;
  return words.some((word) => opName(node).includes(word)) ? 1 : 2;
}

/** Those of the nodes in `places`, each {nodes, report}, that hold every word of `query`: {node, place}, best first. */
function findNodes(query, places) {
  const words = query.toLowerCase().split(/\s+/);
  const found = places.flatMap((place) => place.nodes.flatMap((node) => {
    const { name, op, value, module, source, line, match } = node;
    const family = place.report.matches[match]?.family;
    const text = joined(name, op, value, shortValue(value), module, fileName(source), line, family).toLowerCase();
    return words.every((word) => text.includes(word)) ? [{ node, place, rank: rank(node, words) }] : [];
  }));
  return found.sort((a, b) => a.rank - b.rank);
}

/** Each place has a `title`. Calls `pick(node, place)`. */
function resultsView(query, places, pick) {
  const found = findNodes(query, places);
  const row = ({ node, place: where }) => button(
    "row",
    () => pick(node, where),
    element("span.title", element("b", node.op), place(node.source)),
    element("span", joined(node.kind === "call" && node.name, node.module, node.value)),
    element("span", where.title),
  );
  return [heading("Found", found.length), paged(found, row, 30)];
}
