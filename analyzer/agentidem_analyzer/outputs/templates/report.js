// Filters and pages the entries. They arrive as markup that the template has already escaped.
// The address holds all the state, so Back, a reload and a shared link show the same thing.
const byId = (id) => document.getElementById(id);
const [list, form, previous, next] = ["list", "filters", "previous", "next"].map(byId);
const pageSize = Number(list.dataset.page);
const packSize = Number(list.dataset.pack);
const fields = [...form.elements].filter((field) => field.name);
const EXACT = ["identity", "level", "code", "operation", "cause", "service", "accepted"];
const BARS = 24;
const MOST_NAMED = 8;
const unpacked = new Map();
const number = (n) => n.toLocaleString("en");
const clock = (ms) => new Date(ms).toISOString().slice(0, 19).replace("T", " ");

function unpack(id) {
  if (!unpacked.has(id)) {
    const bytes = Uint8Array.from(atob(byId(id).textContent), (c) => c.charCodeAt(0));
    const stream = new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"));
    unpacked.set(id, new Response(stream).json());
  }
  return unpacked.get(id);
}

// An entry's markup, and its rows of CSV.
async function packed({ place }) {
  return (await unpack(`pack-${Math.floor(place / packSize)}`))[place % packSize];
}

const { entries, header } = await unpack("index");
entries.forEach((entry, place) => (entry.place = place));
let state = {};
let matches = entries;
let drawn = entries.slice(0, pageSize);
let latestDraw = 0;
let typingIn = null;

function isWanted(entry, wanted) {
  const isIn = (name) => entry[name].includes(wanted[name]) || entry[name].includes(wanted[name].trim());
  return (
    EXACT.every((name) => !wanted[name] || isIn(name)) &&
    (wanted.words ?? "").toLowerCase().split(/\s+/).every((word) => entry.words.includes(word)) &&
    (!wanted.from || (entry.time >= Number(wanted.from) && entry.time < Number(wanted.to)))
  );
}

function addressOf(changes) {
  const given = Object.entries({ ...state, page: "", show: "", ...changes });
  return `#${new URLSearchParams(given.filter(([, value]) => value))}`;
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function drawTally(holder) {
  const name = holder.dataset.by;
  const counts = new Map();
  for (const value of matches.flatMap((entry) => entry[name])) counts.set(value, (counts.get(value) ?? 0) + 1);
  const sorted = [...counts].sort((one, other) => other[1] - one[1]);
  const rows = sorted.slice(0, MOST_NAMED).map(([value, count]) => {
    const link = element("a", { href: addressOf({ [name]: value }) }, value);
    const row = element("li", {}, link, " ", element("b", {}, number(count)));
    row.style.setProperty("--share", count / matches.length);
    return row;
  });
  if (sorted.length > MOST_NAMED) rows.push(element("li", {}, `and ${number(sorted.length - MOST_NAMED)} more`));
  holder.replaceChildren(...rows);
  holder.parentElement.hidden = !rows.length;
}

function drawHistogram() {
  const isATime = (ms) => ms !== null && ms < 8e15;
  const times = matches.map((entry) => entry.time).filter(isATime).sort((a, b) => a - b);
  byId("histogram").parentElement.hidden = !times.length;
  if (!times.length) return;
  const width = Math.max(1000, Math.ceil((times.at(-1) - times[0] + 1) / BARS));
  const counts = Array(BARS).fill(0);
  for (const time of times) counts[Math.floor((time - times[0]) / width)] += 1;
  const bars = counts.map((count, n) => {
    const [from, to] = [times[0] + n * width, times[0] + (n + 1) * width];
    const title = `${number(count)} from ${clock(from)} UTC`;
    const bar = element("li", {});
    if (count) bar.append(element("a", { href: addressOf({ from: `${from}`, to: `${to}` }), title, ariaLabel: title }));
    bar.style.setProperty("--share", count / Math.max(...counts));
    return bar;
  });
  byId("histogram").replaceChildren(...bars);
  const ends = [times[0], times[0] + BARS * width].map((time) => element("span", {}, `${clock(time)} UTC`));
  byId("period").replaceChildren(...ends);
}

function showPosition(first) {
  const total = matches.length;
  const last = Math.min(first + pageSize, total);
  const noun = list.dataset.noun + (total === 1 ? "" : "s");
  const position = `${number(first + 1)}–${number(last)} of ${number(total)} ${noun}`;
  byId("count").textContent = total ? position : `No ${noun} match.`;
  previous.hidden = next.hidden = total <= pageSize;
  previous.disabled = first === 0;
  next.disabled = last === total;
}

// A finding that a suite has in several cases is shown in the first.
const entryNamed = (id) => entries.find((x) => x.id === id) ?? entries.find((x) => x.inside.includes(id));

async function draw() {
  const thisDraw = ++latestDraw;
  const hash = location.hash.slice(1);
  state = hash.includes("=") ? Object.fromEntries(new URLSearchParams(hash)) : { show: hash };
  for (const field of fields) {
    if (field.value !== (state[field.name] ?? "")) field.value = state[field.name] ?? "";
  }
  matches = entries.filter((entry) => isWanted(entry, state));
  const named = entryNamed(state.show);
  const lastPage = Math.max(0, Math.ceil(matches.length / pageSize) - 1);
  const asked = matches.includes(named) ? Math.floor(matches.indexOf(named) / pageSize) : state.page - 1 || 0;
  const first = Math.min(Math.max(0, Math.floor(asked)), lastPage) * pageSize;
  state.page = first / pageSize + 1;
  const wanted = matches.slice(first, first + pageSize);
  if (wanted.length !== drawn.length || wanted.some((entry, n) => entry !== drawn[n])) {
    const markup = await Promise.all(wanted.map(packed));
    if (thisDraw !== latestDraw) return; // a later keystroke has overtaken it
    byId("entries").innerHTML = markup.map(([html]) => html).join("");
    drawn = wanted;
  }
  for (const button of document.querySelectorAll(".copy")) button.hidden = false;
  if (byId("overview")) {
    const hadFocus = byId("overview").contains(document.activeElement);
    document.querySelectorAll("[data-by]").forEach(drawTally);
    drawHistogram();
    byId("overview").hidden = !matches.length;
    if (hadFocus) list.focus({ preventScroll: true });
  }
  showPosition(first);
  reveal(byId(named?.id ?? state.show ?? ""));
}

function reveal(target) {
  if (!target) return;
  target.open = true;
  (target.matches(".entry") ? target.firstElementChild : target).focus({ preventScroll: true });
  target.scrollIntoView();
}

function go(address, { replace = false } = {}) {
  history[replace ? "replaceState" : "pushState"](null, "", address);
  return draw();
}

async function download() {
  const rows = (await Promise.all(matches.map(packed))).map(([, csv]) => csv);
  const href = URL.createObjectURL(new Blob([header, ...rows], { type: "text/csv" }));
  element("a", { href, download: "findings.csv" }).click();
}

async function copy(button) {
  const command = button.previousElementSibling;
  getSelection().selectAllChildren(command);
  try {
    await navigator.clipboard.writeText(command.textContent);
    button.textContent = "Copied";
  } catch {
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected: copy it by hand";
  }
  setTimeout(() => (button.textContent = "Copy the command"), 3000);
}

form.addEventListener("input", ({ target }) => {
  // One step back undoes a whole word, and not its last letter.
  const replace = target === typingIn && target.type === "search";
  typingIn = target;
  go(addressOf({ [target.name]: target.value }), { replace });
});
form.addEventListener("focusout", () => (typingIn = null));
form.addEventListener("submit", (event) => event.preventDefault());
byId("clear").addEventListener("click", () => go("#"));
byId("download").addEventListener("click", download);
previous.addEventListener("click", () => go(addressOf({ page: state.page - 1, show: "list" })));
next.addEventListener("click", () => go(addressOf({ page: state.page + 1, show: "list" })));
addEventListener("hashchange", () => {
  typingIn = null;
  draw();
});
addEventListener("click", ({ target }) => {
  if (target.matches(".copy")) copy(target);
  // Following the same link twice changes no address.
  if (target.closest("a")?.href === location.href) draw();
});

form.hidden = false;
draw();
