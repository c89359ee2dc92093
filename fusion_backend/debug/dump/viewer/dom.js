// Builds elements and words. Users' text enters the page through `element` alone, as text and never as markup.

const byId = (id) => document.getElementById(id);

/** `element("p.dim", "text", child)`. Children that are "", false or null are left out. */
function element(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const made = document.createElement(tag);
  made.classList.add(...classes);
  made.append(...children.filter(Boolean));
  return made;
}

function button(selector, onclick, ...children) {
  return Object.assign(element(`button.${selector}`, ...children), { onclick });
}

function styled(target, properties) {
  for (const [name, value] of Object.entries(properties)) target.style.setProperty(name, value);
  return target;
}

/** `row(item)` for each item, `step` of them at a time. */
function paged(items, row, step) {
  const list = element("div.list");
  const extend = (from) => {
    const rows = items.slice(from, from + step).map(row);
    list.append(...rows);
    const left = items.length - from - step;
    const more = button("link", () => (more.remove(), extend(from + step).focus()), `${digits(left)} more…`);
    if (left > 0) list.append(more);
    return rows[0];
  };
  extend(0);
  return list;
}

const digits = new Intl.NumberFormat("en").format;
const count = (number, noun) => `${digits(number)} ${noun}${number === 1 ? "" : "s"}`;
const joined = (...parts) => parts.filter(Boolean).join(" · ");
const fileName = (source) => source.split(/[\\/]/).at(-1);

/** Says 0% and 100% only when they are exact. */
function percent(part, whole) {
  if (!part) return "0%";
  return part === whole ? "100%" : `${Math.min(99, Math.max(1, Math.round((100 * part) / whole)))}%`;
}

function bytes(number) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(number, 1)) / 3));
  return `${Number((number / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}
