// Filters and pages the entries. They arrive as markup that the template has already escaped.
const byId = (id) => document.getElementById(id);
const [list, form, previous, next] = ["list", "filters", "previous", "next"].map(byId);
const pageSize = Number(list.dataset.page);
const packSize = Number(list.dataset.pack);
const unpacked = new Map();

function unpack(id) {
  if (!unpacked.has(id)) {
    const bytes = Uint8Array.from(atob(byId(id).textContent), (c) => c.charCodeAt(0));
    const stream = new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"));
    unpacked.set(id, new Response(stream).json());
  }
  return unpacked.get(id);
}

async function markupOf(number) {
  return (await unpack(`pack-${Math.floor(number / packSize)}`))[number % packSize];
}

const index = await unpack("index");
let matches = [...index.keys()];
let first = 0;
let latestDraw = 0;

function match() {
  const wanted = Object.fromEntries(new FormData(form));
  const words = wanted.words.toLowerCase().split(/\s+/);
  matches = [...index.keys()].filter((number) => {
    const [level, codes, accepted, text] = index[number];
    return (
      (!wanted.level || wanted.level === level) &&
      (!wanted.code || codes.includes(wanted.code)) &&
      (!wanted.accepted || wanted.accepted === String(accepted)) &&
      words.every((word) => text.includes(word))
    );
  });
}

function showPosition() {
  const total = matches.length;
  const last = Math.min(first + pageSize, total);
  const [from, to, all] = [first + 1, last, total].map((n) => n.toLocaleString("en"));
  const noun = list.dataset.noun + (total === 1 ? "" : "s");
  byId("count").textContent = total ? `${from}–${to} of ${all} ${noun}` : `No ${noun} match.`;
  previous.hidden = next.hidden = total <= pageSize;
  previous.disabled = first === 0;
  next.disabled = last === total;
}

async function draw(from) {
  const thisDraw = ++latestDraw;
  first = from;
  const markup = await Promise.all(matches.slice(from, from + pageSize).map(markupOf));
  if (thisDraw !== latestDraw) return; // a later keystroke has overtaken it
  byId("entries").innerHTML = markup.join("");
  showPosition();
}

async function turn(pages) {
  await draw(first + pages * pageSize);
  list.scrollIntoView();
}

// The entry that a link names may be on another page, or filtered out.
async function reveal() {
  const number = Number(/^#entry-(\d+)$/.exec(location.hash)?.[1]);
  if (!(number < index.length)) return;
  if (!byId(`entry-${number}`)) {
    form.reset();
    match();
    await draw(number - (number % pageSize));
  }
  const entry = byId(`entry-${number}`);
  if (!entry) return;
  entry.open = true;
  entry.focus({ preventScroll: true });
  entry.scrollIntoView();
}

form.addEventListener("input", () => {
  match();
  draw(0);
});
form.addEventListener("submit", (event) => event.preventDefault());
previous.addEventListener("click", () => turn(-1));
next.addEventListener("click", () => turn(1));
addEventListener("hashchange", reveal);
// Following the same link twice changes no hash.
addEventListener("click", ({ target }) => target.closest("a")?.hash === location.hash && reveal());

form.hidden = false;
showPosition();
reveal();
