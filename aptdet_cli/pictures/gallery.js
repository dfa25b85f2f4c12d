// The page: a row for each tile, the keys, and the photo viewer.
const $ = (selector, within = document) => within.querySelector(selector);
const copyOf = template => $(template).content.firstElementChild.cloneNode(true);
const plural = (count, one, many) => `${count.toLocaleString("en")} ${count === 1 ? one : many}`;
const viewer = $("#viewer");
const hues = new Map();
let viewed = { row: 0, crop: 0 };
let unsaved = false; // names that neither the browser nor a file holds

function say(text, failed = false) {
  $("#message").textContent = text;
  $("#message").classList.toggle("failed", failed);
}

function placeFrame(frame, percents) {
  ["left", "top", "width", "height"].forEach((side, n) => (frame.style[side] = `${percents[n]}%`));
}

function paint(element, name) {
  const key = classKey(name);
  if (!hues.has(key)) hues.set(key, (250 + hues.size * 137.5) % 360);
  element.style.setProperty("--hue", hues.get(key));
}

// Each name with the rows that bear it, leaving out one row.
function namesInUse(except) {
  const used = new Map();
  data.tiles.forEach((tile, row) => {
    const name = nameOf(tile);
    if (!name || isMark(name) || row === except) return;
    if (!used.has(classKey(name))) used.set(classKey(name), { name, rows: [] });
    used.get(classKey(name)).rows.push(row);
  });
  return [...used.values()];
}

function completion(row) {
  const typed = inputs[row].value.trimStart().toLowerCase();
  const matches = namesInUse(row).filter(({ name }) => typed && name.toLowerCase().startsWith(typed));
  const whole = matches.find(({ name }) => name.length === typed.length);
  return (whole ?? matches.sort((a, b) => b.rows.length - a.rows.length)[0])?.name;
}

function refresh() {
  data.tiles.forEach((tile, row) => {
    const name = nameOf(tile);
    inputs[row].value = name;
    rows[row].className = isMark(name) ? "marked" : name && "named";
    if (rows[row].className === "named") paint(rows[row], name);
  });
  const used = namesInUse();
  $("#names").replaceChildren(...used.map(chip));
  const count = used.reduce((sum, { rows }) => sum + rows.length, 0);
  $("#count").textContent = `${count} of ${data.tiles.length} named`;
}

function chip({ name, rows }) {
  const button = Object.assign(document.createElement("button"), { title: "Go to its next row" });
  button.append(name, Object.assign(document.createElement("small"), { textContent: rows.length }));
  paint(button, name);
  button.onmousedown = event => event.preventDefault(); // the focus tells where we are
  button.onclick = () => goTo(rows.find(row => row > inputs.indexOf(document.activeElement)) ?? rows[0]);
  return button;
}

function keep() {
  try {
    store();
  } catch {
    unsaved = true;
    say("This browser does not let the page keep your names. Save them before you leave.", true);
  }
}

function type(row, text) {
  const known = namesInUse(row).find(({ name }) => classKey(name) === classKey(text));
  setName(data.tiles[row].id, known?.name ?? tidy(text));
  say("");
  keep();
}

function goTo(row) {
  refresh();
  if (row < 0) return;
  if (row >= rows.length) return $("#save").focus();
  inputs[row].focus({ preventScroll: true });
  inputs[row].select();
  rows[row].scrollIntoView({ block: "nearest" });
}

function onKey(event, row) {
  const { key, shiftKey, target: input } = event;
  if (event.isComposing || event.metaKey || event.ctrlKey !== event.altKey) return; // both are AltGr
  const replacing = input.selectionEnd - input.selectionStart === input.value.length;
  const above = () => data.tiles.slice(0, row).map(nameOf).findLast(name => name && !isMark(name));
  if (key === "ArrowUp" || (shiftKey && (key === "Enter" || key === "Tab") && row > 0)) {
    goTo(row - 1);
  } else if (key === "ArrowDown" || key === "Enter") {
    goTo(row + 1);
  } else if (key === "Tab" && !shiftKey) {
    if ($(".ghost", rows[row]).textContent) type(row, completion(row));
    goTo(row + 1);
  } else if (replacing && key === " ") {
    view(row, 0);
  } else if (replacing && key === "=" && above()) {
    type(row, above());
    goTo(row + 1);
  } else {
    return;
  }
  event.preventDefault();
}

function view(row, place) {
  const { crops } = data.tiles[row];
  if (!crops.length) return;
  viewed = { row, crop: (place + crops.length) % crops.length };
  const crop = crops[viewed.crop];
  $("img", viewer).src = data.photos[crop.photo].uri;
  $("b", viewer).textContent = `${viewed.crop + 1} of ${crops.length} · ${data.photos[crop.photo].name}`;
  placeFrame($(".frame", viewer), crop.inPhoto);
  if (!viewer.open) {
    inputs[row].focus({ preventScroll: true }); // closing gives the focus back
    viewer.showModal();
  }
}

function buildRow(tile, row) {
  const item = copyOf("#tile");
  const [input, ghost] = [$("input", item), $(".ghost", item)];
  $("small", item).textContent = `#${row + 1} · ${plural(tile.boxes, "box", "boxes")}`;
  input.ariaLabel = `Name of tile ${row + 1}`;
  input.onkeydown = event => onKey(event, row);
  input.oninput = () => {
    type(row, input.value);
    const rest = completion(row)?.slice(input.value.trimStart().length);
    ghost.textContent = rest ? input.value + rest : "";
  };
  input.onblur = () => {
    ghost.textContent = "";
    refresh();
  };
  tile.crops.forEach((crop, place) => {
    const button = copyOf("#crop");
    button.title = data.photos[crop.photo].name;
    button.onclick = () => view(row, place);
    $("img", button).src = crop.uri;
    placeFrame($(".frame", button), crop.inCrop);
    $(".crops", item).append(button);
  });
  return item;
}

function save() {
  if (!names.size) return say("There is nothing to save yet. Type a name beside a row.", true);
  const href = URL.createObjectURL(new Blob([toCsv()], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href, download: "names.csv" }).click();
  unsaved = false;
  say("names.csv is among your downloads. Next: make finetune NAMES=names.csv");
}

async function load(file) {
  let named;
  try {
    named = fromCsv(new TextDecoder("utf-8", { fatal: true }).decode(await file.arrayBuffer()));
  } catch (error) {
    const cause = error instanceof TypeError ? "it is not UTF-8 text; save it as CSV UTF-8" : error.message;
    return say(`${file.name} was not loaded: ${cause}.`, true);
  }
  for (const [id, name] of named) setName(id, name);
  say(`Loaded ${plural(named.length, "name", "names")} from ${file.name}.`);
  keep();
  resume();
}

function resume() {
  goTo(Math.min(data.tiles.findLastIndex(nameOf) + 1, rows.length - 1));
}

const rows = data.tiles.map(buildRow);
const inputs = rows.map(item => $("input", item));
$("#tiles").append(...rows);

$("#save").onclick = save;
$("#load").onclick = () => $("#file").click();
$("#file").onchange = async ({ target }) => {
  await load(target.files[0]);
  target.value = "";
};
$("img", viewer).onload = ({ target }) =>
  viewer.style.setProperty("--aspect", target.naturalWidth / target.naturalHeight);
viewer.onclick = () => viewer.close();
viewer.onkeydown = event => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (step) view(viewed.row, viewed.crop + step);
  else if (event.key === " " || event.key === "Enter") viewer.close();
  else return;
  event.preventDefault();
};
addEventListener("keydown", event => {
  if (!(event.ctrlKey || event.metaKey) || event.key.toLowerCase() !== "s") return;
  event.preventDefault();
  save();
});
addEventListener("storage", () => {
  restore(); // the gallery is open in another tab too
  refresh();
});
addEventListener("beforeunload", event => unsaved && event.preventDefault());

history.scrollRestoration = "manual";
try {
  restore();
} catch {
  keep(); // which says that it cannot
}
resume();
