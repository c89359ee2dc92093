// Puts nodes on a grid a few columns wide, top to bottom, so that a graph of any size scrolls one way only.
// An edge that cannot go straight down takes a lane in the gutter between two columns.

const COLUMNS = 3;
const ORDERS = [[1, 0, 2], [1, 2, 0], [0, 1, 2], [2, 1, 0], [0, 2, 1], [2, 0, 1]]; // of the columns, best first
const LANES = 3; // in each gutter; more edges than that share lanes
const REACH = 8; // rows that a node may rise above the lowest so far, which keeps the program's order readable
const BOX_HEIGHT = 36;
const GAP = 22;
const FRAME_GAP = 20; // added where a block starts or ends

/** {boxes: a Map from node to box, in reading order; frames; edges; height}. Each y is in pixels. */
function layOut(stage) {
  const boxes = new Map();
  for (const node of stage.drawable) {
    if (standIn(node) === node) boxes.set(node, { node, sources: new Set() });
  }
  for (const node of stage.drawable) {
    const target = standIn(node);
    for (const input of node.inputs) {
      const betweenRepeats = target !== node && input.stretch === node.stretch;
      if (input.kind !== "parameter" && !betweenRepeats) boxes.get(target).sources.add(boxes.get(standIn(input)));
    }
  }
  const rows = assignRows(boxes.values());
  const grid = rows.map(assignColumns);
  const ordered = grid.flat().filter(Boolean);
  return { boxes: new Map(ordered.map((box) => [box.node, box])), ...stack(rows), edges: route(ordered, grid) };
}

/** Each box goes in the first row with room below its sources. A stretch of repeats has its rows to itself. */
function assignRows(boxes) {
  const rows = [];
  let floor = 0;
  let stretch;
  for (const box of boxes) {
    if (box.node.stretch !== stretch || box.node.kind === "output") floor = rows.length;
    stretch = box.node.stretch;
    box.row = Math.max(floor, rows.length - (box.sources.size ? REACH : 1));
    for (const source of box.sources) box.row = Math.max(box.row, source.row + 1);
    while (rows[box.row]?.length === COLUMNS) box.row++;
    (rows[box.row] ??= []).push(box);
  }
  return rows;
}

/** A row's cells, in the order that keeps boxes nearest below their sources. A box that is alone takes the middle. */
function assignColumns(row) {
  const strain = (box, column) => [...box.sources].reduce(
    (sum, source) => sum + Math.abs(source.column - column) / (box.row - source.row), 0,
  );
  const cost = (order) => row.reduce((sum, box, at) => sum + strain(box, order[at]), 0);
  const order = row.length === 1 ? ORDERS[0] : least(ORDERS, cost);
  const cells = Array(COLUMNS).fill(null);
  row.forEach((box, at) => (cells[(box.column = order[at])] = box));
  return cells;
}

/** Gives each box its y, and each stretch a frame. */
function stack(rows) {
  const frames = [];
  let y = GAP;
  let previous;
  for (const row of rows) {
    const { stretch } = row[0].node;
    if (previous && stretch !== previous) y += FRAME_GAP / 2;
    if (stretch && stretch !== previous) {
      frames.push({ stretch, top: y - GAP / 4 });
      y += FRAME_GAP;
    }
    for (const box of row) Object.assign(box, { y, alone: row.length === 1 });
    y += BOX_HEIGHT + GAP;
    if (stretch) frames.at(-1).bottom = y - GAP / 2;
    previous = stretch;
  }
  return { frames, height: y };
}

/** Edges {source, target, track}, where a track is {gutter, lane}, or null for straight down from the source. */
function route(boxes, grid) {
  const targets = new Map(boxes.map((box) => [box, []]));
  for (const box of boxes) for (const source of box.sources) targets.get(source).push(box);

  const tracks = Array.from({ length: (COLUMNS + 1) * LANES }, (_, index) => (
    { gutter: Math.floor(index / LANES), lane: index % LANES, busyUntil: 0 }
  ));
  return boxes.flatMap((source) => {
    const last = targets.get(source).at(-1)?.row ?? 0;
    let blocked = source.row + 1;
    while (blocked < last && !grid[blocked][source.column]) blocked++;
    let track = null;
    if (blocked < last) {
      const distance = ({ gutter }) => Math.abs(gutter - 0.5 - source.column);
      track = least(tracks, (each) => Math.max(0, each.busyUntil - source.row) * COLUMNS + distance(each));
      track.busyUntil = Math.max(track.busyUntil, last);
    }
    return targets.get(source).map((target) => ({ source, target, track: target.row > blocked ? track : null }));
  });
}

/** The first of the items that cost the least. */
function least(items, cost) {
  const costs = items.map(cost);
  return items[costs.indexOf(Math.min(...costs))];
}
