// Draws one stage. Only the part near the viewport is in the document, so a graph's size does not slow scrolling.

const BAND = 500; // pixels drawn beyond the viewport, and scrolled between repaints
const GUTTER = 24;
const WIDEST_BOX = 230;

const shortValue = (value) => value.replace(/\b(b?f|u?i)(?:loat|nt)(\d+)/g, "$1$2");
const shortOp = (op) => op.replace(/^aten\./, "");
const isFusedOp = (node) => node.op.startsWith("fusion.");

class Pane {
  /** Calls `onPick(node)` when the user picks a node. */
  constructor(root, onPick) {
    Object.assign(this, { root, onPick, canvas: element("div.canvas") });
    root.append(this.canvas);
    root.onscroll = () => this.band !== Math.floor(root.scrollTop / BAND) && this.paint();
    root.onkeydown = (event) => this.press(event);
    new ResizeObserver(() => this.paint()).observe(root);
  }

  load(stage) {
    Object.assign(this, { stage, selected: null, current: null, related: new Set() });
    this.arrange();
    this.root.scrollTop = 0;
    this.paint();
  }

  arrange() {
    this.layout = layOut(this.stage);
    styled(this.canvas, { height: `${this.layout.height}px` });
  }

  /** Highlights the `related` nodes, and scrolls to `selected`, or else to the first of them. */
  highlight(related, selected = null) {
    const drawn = (node) => (node?.kind === "parameter" ? node.users[0] : node);
    this.selected = drawn(selected);
    const target = this.selected ?? drawn(related[0]);
    this.current = target; // whose line the code view shows
    if (target && standIn(target) !== target) {
      target.block.show(target.repeat);
      this.arrange();
    }
    this.related = new Set(related);
    if (target) this.scrollTo(this.layout.boxes.get(target).y);
    this.paint();
  }

  scrollTo(y) {
    const { scrollTop, clientHeight } = this.root;
    if (y < scrollTop || y + BOX_HEIGHT > scrollTop + clientHeight) this.root.scrollTop = y - clientHeight / 3;
  }

  toggle({ block, folded }) {
    this.open(block, folded ? "all" : null);
  }

  /** As in `Block.show`. */
  open(block, which) {
    block.show(which);
    this.arrange();
    const first = block.members[(which ?? 0) * block.period];
    if (first) this.scrollTo(this.layout.frames.find((frame) => frame.stretch === first.stretch).top);
    if (this.selected?.block === block && Number.isInteger(which)) {
      this.onPick(block.members[which * block.period + (block.members.indexOf(this.selected) % block.period)]);
    } else if (this.selected && standIn(this.selected) !== this.selected) this.onPick(standIn(this.selected));
    this.paint();
    this.root.focus();
  }

  press(event) {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    const nodes = [...this.layout.boxes.keys()];
    const at = nodes.indexOf(this.selected);
    const start = nodes.find((node) => this.related.has(node))
      ?? nodes.find((node) => this.layout.boxes.get(node).y >= this.root.scrollTop);
    const step = (by) => (at < 0 ? start : nodes[at + by] ?? this.selected);
    const next = { ArrowDown: step(1), ArrowUp: step(-1), Home: nodes[0], End: nodes.at(-1) }[event.key];
    if (next) this.onPick(next);
    else if (event.key !== "Enter" || !this.selected?.block) return;
    else if (event.shiftKey) this.open(this.selected.block, this.selected.repeat);
    else this.toggle(this.selected.stretch);
    event.preventDefault();
  }

  paint() {
    const { scrollTop, clientHeight, clientWidth } = this.root;
    if (!this.layout || !clientWidth) return;
    this.band = Math.floor(scrollTop / BAND);
    this.top = Math.max(0, (this.band - 1) * BAND);
    this.bottom = Math.min(this.layout.height, (this.band + 2) * BAND + clientHeight);
    this.pitch = Math.min(WIDEST_BOX + GUTTER, Math.floor((clientWidth - GUTTER) / COLUMNS));
    this.left = Math.floor((clientWidth - COLUMNS * this.pitch) / 2);

    const near = (top, bottom) => top < this.bottom && bottom > this.top;
    const { boxes, frames, edges } = this.layout;
    this.root.removeAttribute("aria-activedescendant");
    this.canvas.replaceChildren(
      ...frames.filter((frame) => near(frame.top, frame.bottom)).map((frame) => this.drawFrame(frame)),
      this.drawEdges(edges.filter((edge) => near(edge.source.y, edge.target.y))),
      ...[...boxes.values()].filter((box) => near(box.y, box.y + BOX_HEIGHT)).map((box) => this.drawBox(box)),
    );
  }

  centre(column) {
    return this.left + (column + 0.5) * this.pitch;
  }

  drawBox({ node, column, y, alone }) {
    const match = this.stage.report.matches[node.match];
    const title = element("b", shortOp(node.op));
    const value = element("small", shortValue(node.value));
    const box = element("div.node", title, value, node.misses.length > 0 && missBadge());
    box.classList.toggle("terminal", node.kind !== "call");
    box.classList.toggle("kernel", isFusedOp(node));
    box.classList.toggle("dead", Boolean(node.dead));
    box.classList.toggle("alone", alone);
    box.classList.toggle("related", this.related.has(node));
    Object.assign(box, { role: "option", ariaSelected: node === this.selected, onclick: () => this.onPick(node) });
    box.title = joined(node.op, node.value, node.module, match?.family, node.dead && "dead", node.reason);
    if (node === this.selected) this.root.setAttribute("aria-activedescendant", (box.id = `${this.root.id}-node`));
    if (match) marked(box, match);
    return styled(box, pixels({ left: this.centre(column), top: y, width: this.pitch - GUTTER, height: BOX_HEIGHT }));
  }

  drawFrame({ stretch, top, bottom }) {
    const { block, first, times, folded } = stretch;
    const text = times > 1 ? `× ${digits(times)}` : `${digits(first + 1)} of ${digits(block.times)}`;
    const toggle = button("times", () => this.toggle(stretch), text);
    const title = `${count(block.period, "node")}, ${block.times} times. Click to ${folded ? "unfold" : "fold"} all.`;
    // Not tab stops, since a repaint would drop the focus. Enter on any of the block's nodes does the same.
    Object.assign(toggle, { title, tabIndex: -1, ariaExpanded: !folded });
    const frame = element(folded ? "div.frame.folded" : "div.frame", toggle, folded && this.drawRepeats(stretch));
    return styled(frame, pixels({ top, height: bottom - top }));
  }

  drawRepeats({ block, first, times }) {
    const module = (repeat) => block.members[repeat * block.period].module;
    const option = (_, at) => element("option", joined(digits(first + at + 1), module(first + at)));
    const menu = element("select.repeats", element("option", "Open one…"), ...Array.from({ length: times }, option));
    const onchange = () => this.open(block, first + menu.selectedIndex - 1);
    return Object.assign(menu, { onchange, tabIndex: -1, ariaLabel: "Open one repeat" });
  }

  drawEdges(edges) {
    const svg = (tag, attributes) => {
      const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
      for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
      return made;
    };
    const path = (kind, some) => {
      const pieces = new Set();
      for (const edge of some) for (const piece of this.trace(edge)) pieces.add(piece);
      return svg("path", { class: kind, d: [...pieces].join("") });
    };
    const touching = edges.filter(({ source, target }) => [source.node, target.node].includes(this.selected));
    const [width, height] = [this.root.clientWidth, this.bottom - this.top];
    const picture = svg("svg", { width, height, viewBox: `0 ${this.top} ${width} ${height}`, "aria-hidden": true });
    picture.append(path("edges", edges), path("edges touching", touching));
    return styled(picture, pixels({ top: this.top }));
  }

  /** An edge's pieces near the viewport. The many edges that only pass by give the same few lines. */
  trace({ source, target, track }) {
    const [from, to] = [this.centre(source.column), this.centre(target.column)];
    const x = track ? this.centre(track.gutter - 0.5) + [0, -5, 5][track.lane] : from;
    const [start, end] = [source.y + BOX_HEIGHT, target.y];
    const bend = (x0, y, x1, drop) => `M${x0} ${y}C${x0} ${y + drop / 2} ${x1} ${y + drop / 2} ${x1} ${y + drop}`;
    return [
      track && start > this.top ? bend(from, start, x, GAP) : "",
      `M${x} ${Math.max(this.top, track ? start + GAP : start)}V${Math.min(this.bottom, end - GAP)}`,
      end - GAP < this.bottom ? `${bend(x, end - GAP, to, GAP - 5)}v4m-3 -4l3 4l3 -4` : "",
    ];
  }
}

const pixels = (sizes) => Object.fromEntries(Object.entries(sizes).map(([name, size]) => [name, `${size}px`]));
