// The names, and their file. They are kept by pseudo-class and not by tile, so that those given in
// another stage's gallery, whose tiles are grouped otherwise, are shown and saved without loss.
const STORE = `aptdet names ${data.prefix}`;
const NOT_TEXT = new RegExp(`^(?:${data.notText})$`, "is");
const names = new Map();

const membersOf = id => id.split("_").slice(1);
const tidy = name => name.trim().replace(/\s+/g, " ");
const isMark = name => name === "?" || name === "-";
const nameOf = tile => membersOf(tile.id).map(member => names.get(member)).find(Boolean) ?? "";

function classKey(name) {
  const plain = tidy(name.normalize("NFKC"));
  return plain.length > 1 ? plain.toLowerCase() : plain;
}

function setName(id, name) {
  for (const member of membersOf(id)) name ? names.set(member, name) : names.delete(member);
}

function restore() {
  const stored = JSON.parse(localStorage.getItem(STORE)) ?? [];
  names.clear();
  for (const [member, name] of stored) names.set(member, name);
}

function store() {
  localStorage.setItem(STORE, JSON.stringify([...names]));
}

function toCsv() {
  const groups = data.tiles.map(tile => membersOf(tile.id));
  const shown = new Set(groups.flat());
  groups.push(...[...names.keys()].filter(member => !shown.has(member)).map(member => [member]));
  const lines = ["id,name"];
  for (const members of groups) {
    for (const name of new Set(members.map(member => names.get(member)).filter(Boolean))) {
      const id = [data.prefix, ...members.filter(member => names.get(member) === name)].join("_");
      const text = NOT_TEXT.test(name) ? `'${name}` : name;
      lines.push(`${id},${/[",;|]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text}`);
    }
  }
  const csv = lines.join("\n") + "\n";
  return /[^\0-\x7f]/.test(csv) ? `\ufeff${csv}` : csv; // without the mark, Excel misreads UTF-8
}

function parseCsv(text, delimiter) {
  const cell = new RegExp(` *(?:"((?:[^"]|"")*)" *|([^${delimiter}\\n]*))([${delimiter}\\n]|$)`, "gy");
  const rows = [[]];
  for (const [, quoted, bare, end] of text.replace(/\r\n?/g, "\n").matchAll(cell)) {
    rows.at(-1).push((quoted?.replaceAll('""', '"') ?? bare).trim());
    if (end !== delimiter) rows.push([]);
  }
  return rows;
}

// The id and name of each named row, or an error that says what is wrong.
function fromCsv(text) {
  const lower = row => row.map(cell => cell.toLowerCase());
  const isHeader = row => lower(row).includes("id") && lower(row).includes("name");
  const rows = [...data.delimiters].map(mark => parseCsv(text, mark)).find(rows => rows.some(isHeader));
  if (!rows) throw new Error("it has no header id,name");
  const header = lower(rows.find(isHeader));
  const named = [];
  for (const row of rows.slice(rows.findIndex(isHeader)).filter(row => !isHeader(row))) {
    const [id, cell] = ["id", "name"].map(column => row[header.indexOf(column)] ?? "");
    const name = tidy(cell.startsWith("'") && NOT_TEXT.test(cell.slice(1)) ? cell.slice(1) : cell);
    if (!name) continue;
    if (row.slice(header.length).some(Boolean)) throw new Error(`the row of ${id} has too many cells`);
    if (!id.toLowerCase().startsWith(`${data.prefix}_`)) throw new Error(`${id} is of another clustering`);
    named.push([id, name]);
  }
  return named;
}
