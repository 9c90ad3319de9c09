// Filters and pages the findings, and shows a case. They arrive as markup that is already escaped.
// The address holds all the state, so Back, a reload and a shared link show the same thing.
const byId = (id) => document.getElementById(id);
const [list, form, previous, next] = ["list", "filters", "previous", "next"].map(byId);
const pageSize = Number(list.dataset.page);
const packSize = Number(list.dataset.pack);
const fields = [...form.elements].filter((field) => field.name);
const EXACT = ["identity", "code", "operation", "cause", "service", "accepted"];
const BARS = 24;
const MOST_NAMED = 8;
const unpacked = new Map();
const number = (n) => n.toLocaleString("en");
const findings = (n) => `${number(n)} finding${n === 1 ? "" : "s"}`;
const timeOf = (ms) => new Date(ms).toISOString().slice(0, 19);
const clock = (ms) => timeOf(ms).replace("T", " ");

function unpack(id) {
  if (!unpacked.has(id)) {
    const bytes = Uint8Array.from(atob(byId(id).textContent), (c) => c.charCodeAt(0));
    const stream = new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"));
    unpacked.set(id, new Response(stream).json());
  }
  return unpacked.get(id);
}

// A finding's markup and its row of CSV, or a case's markup.
async function packed({ place }) {
  return (await unpack(`pack-${Math.floor(place / packSize)}`))[place % packSize];
}

const { entries, cases, header } = await unpack("index");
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
    (!wanted.from || (entry.time !== null && entry.time >= Date.parse(`${wanted.from}Z`))) &&
    (!wanted.to || (entry.time !== null && entry.time < Date.parse(`${wanted.to}Z`)))
  );
}

function hasLevel({ level: [level] }, wanted) {
  if (wanted) return wanted === "all" || wanted === level;
  return level !== "INFO" || !("hidesInfo" in list.dataset);
}

// Only what a field shows may filter, so that nothing is left out unseen.
function showFilters(asked) {
  for (const field of fields) {
    const isUsable = field.type !== "datetime-local" || /^\d+-\d\d-\d\dT/.test(asked[field.name]);
    const value = (isUsable && asked[field.name]) || "";
    if (field.options && ![...field.options].some((each) => each.value === value)) field.add(new Option(value));
    if (field.value !== value) field.value = value;
    if (value) field.parentElement.hidden = false;
    field.classList.toggle("set", Boolean(field.value));
  }
  return Object.fromEntries(fields.map((field) => [field.name, field.value]));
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

// A bar may reach past the end of the times that are already chosen.
function within(from, to) {
  const end = state.to ? Math.min(to, Date.parse(`${state.to}Z`)) : to;
  return { from: timeOf(from), to: timeOf(end) };
}

function drawHistogram() {
  const isATime = (ms) => ms !== null && ms < 2e14;
  const times = matches.map((entry) => entry.time).filter(isATime).sort((a, b) => a - b);
  byId("histogram").parentElement.hidden = !times.length;
  if (!times.length) return;
  // In whole seconds, as the fields that a bar fills in are.
  const start = Math.floor(times[0] / 1000) * 1000;
  const width = Math.ceil((times.at(-1) - start + 1) / BARS / 1000) * 1000;
  const counts = Array(BARS).fill(0);
  for (const time of times) counts[Math.floor((time - start) / width)] += 1;
  const bars = counts.map((count, n) => {
    const [from, to] = [start + n * width, start + (n + 1) * width];
    const title = `${number(count)} from ${clock(from)} UTC`;
    const bar = element("li", {});
    if (count) bar.append(element("a", { href: addressOf(within(from, to)), title, ariaLabel: title }));
    bar.style.setProperty("--share", count / Math.max(...counts));
    return bar;
  });
  byId("histogram").replaceChildren(...bars);
  const ends = [start, start + BARS * width].map((time) => element("span", {}, `${clock(time)} UTC`));
  byId("period").replaceChildren(...ends);
}

function showPosition(first) {
  const total = matches.length;
  const last = Math.min(first + pageSize, total);
  const position = `${number(first + 1)}–${number(last)} of ${findings(total)}`;
  byId("count").textContent = total ? position : "No findings match.";
  previous.hidden = next.hidden = total <= pageSize;
  previous.disabled = first === 0;
  next.disabled = last === total;
}

function showMatching(ofAnyLevel) {
  const count = matches.length;
  const isAll = count === entries.length;
  const words = isAll ? `${findings(count)}.` : `The filters leave ${number(count)} of ${findings(entries.length)}.`;
  byId("matching").replaceChildren(count ? words : "No findings match, so there is nothing to download.");
  if (!state.level && ofAnyLevel > count) {
    const more = `Show ${number(ofAnyLevel - count)} more, for information only`;
    byId("matching").append(" ", element("a", { href: addressOf({ level: "all" }) }, more));
  }
  byId("download").disabled = !count;
  byId("download").textContent = count ? `Download ${findings(count)} as CSV` : "Download as CSV";
}

// A finding's id is its fingerprint and then its case. Another report may have it in another case.
function entryNamed(id) {
  const fingerprint = id.match(/^f-\w+/)?.[0];
  return entries.find((x) => x.id === id) ?? (fingerprint && entries.find((x) => x.id.startsWith(fingerprint)));
}

// Says so where a link leads to nothing, or not to the very thing that it names.
function showMissing(id, target) {
  const noun = { f: "finding", case: "case", bug: "bug" }[id.split("-")[0]];
  const isElsewhere = target && !target.id.startsWith(id);
  const notice = byId("missing");
  notice.hidden = !noun || (Boolean(target) && !isElsewhere);
  notice.textContent = isElsewhere
    ? "This report does not have the linked finding at the same place. This one has the same fingerprint."
    : `The linked ${noun} is not in this report. It may have been fixed, or be from another run.`;
  if (isElsewhere) target.prepend(notice);
  return notice.hidden || isElsewhere ? target : notice;
}

async function draw() {
  const thisDraw = ++latestDraw;
  const hash = location.hash.slice(1);
  const given = hash.includes("=") ? Object.fromEntries(new URLSearchParams(hash)) : { show: hash };
  const { show = "", page } = given;
  const named = entryNamed(show);
  if (named && !hasLevel(named, given.level)) given.level = "all";
  state = { ...showFilters(given), page };
  document.querySelector("main").prepend(byId("missing"));
  const ofAnyLevel = entries.filter((entry) => isWanted(entry, state));
  matches = ofAnyLevel.filter((entry) => hasLevel(entry, state.level));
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
  // The case that was last asked for stays, so that the page does not jump as a filter changes.
  if (cases.includes(show) && !byId(show)) {
    const [html] = await packed({ place: entries.length + cases.indexOf(show) });
    if (thisDraw !== latestDraw) return;
    byId("cases").innerHTML = html;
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
  showMatching(ofAnyLevel.length);
  reveal(showMissing(show, byId(named?.id ?? show)));
}

function reveal(target) {
  if (!target) return;
  target.open = true;
  (target.matches("details") ? target.firstElementChild : target).focus({ preventScroll: true });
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
byId("clear").addEventListener("click", () => go("#list"));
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
byId("cases")?.replaceChildren();
draw();
