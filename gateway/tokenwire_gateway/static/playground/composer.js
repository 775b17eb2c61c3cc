// The message that is being written: its text, and the images attached, pasted or dropped.

import { element } from "./format.js";
import { keepImage, thumbnail } from "./images.js";
import { readsImages } from "./models.js";
import { thisTab } from "./storage.js";

const LARGEST_IMAGE = 23 * 2 ** 20; // in base64, this nearly fills a request
const TEXT_ONLY = "This model doesn't read images.";

const $ = (id) => document.getElementById(id);
let images = [];
let adding = 0;

export const unsent = () => ({ prompt: $("prompt").value, images });
export const hasUnsent = () => !adding && Boolean($("prompt").value.trim() || images.length);

export function setUnsent(message) {
  $("prompt").value = message.prompt;
  setImages(message.images);
}

/** Whether the chosen model can take the message. If not, says so. */
export function suitsModel(message) {
  const suits = !message.images?.length || readsImages();
  $("image-problem").textContent = suits ? "" : TEXT_ONLY;
  return suits;
}

function setImages(list) {
  thisTab.write("unsentImages", (images = list));
  const buttons = images.map((image) => {
    const button = element("button", "", thumbnail(image));
    Object.assign(button, { type: "button", ariaLabel: `Remove ${image.name}`, title: "Remove" });
    button.addEventListener("click", () => setImages(images.filter((other) => other !== image)));
    return button;
  });
  $("attached").replaceChildren(...buttons);
  $("prompt").dispatchEvent(new Event("input"));
}

async function addFiles(files) {
  if (!suitsModel({ images: files })) return;
  adding++;
  for (const file of files) $("image-problem").append((await addFile(file)) ?? "");
  $("image-problem").normalize();
  adding--;
  setImages(images);
  $("prompt").focus();
}

/** Gives what is wrong with it, if anything is. */
async function addFile(picked) {
  const { name, type, size } = picked;
  if (size > LARGEST_IMAGE) return `${name} is over ${LARGEST_IMAGE / 2 ** 20} MiB. `;
  const known = $("files").accept.split(",").includes(type);
  const bitmap = known && (await createImageBitmap(picked).catch(() => null));
  if (!bitmap) return `${name} can't be read as a PNG, JPEG, WebP or GIF. `;
  bitmap.close();
  const id = crypto.getRandomValues(new Uint32Array(3)).join("-");
  // A copy, since a picked file can't be read once it has changed on the disk.
  const kept = await keepImage(id, new Blob([await picked.arrayBuffer()], { type }));
  images = [...images, { id, name }];
  if (!kept) return `This browser won't store ${name}, so a reload will lose it. `;
}

$("prompt").addEventListener("input", ({ target }) => {
  thisTab.write("unsent", target.value);
  target.style.height = "auto";
  target.style.height = `${target.scrollHeight}px`;
});
$("prompt").addEventListener("keydown", (event) => {
  // A touch keyboard has no Shift+Enter, so there Enter adds a line and the button sends.
  const addsLine = event.shiftKey || matchMedia("(pointer: coarse)").matches;
  if (event.key !== "Enter" || addsLine || event.isComposing) return;
  event.preventDefault();
  $("composer").requestSubmit();
});
$("attach").addEventListener("click", () => $("files").click());
$("files").addEventListener("change", ({ target }) => {
  addFiles([...target.files]);
  target.value = "";
});
addEventListener("paste", ({ clipboardData: { files, types } }) => {
  // Text from an office program comes with a picture of itself.
  const isText = types.includes("text/plain") && types.includes("text/html");
  if (files.length && !isText) addFiles([...files]);
});
for (const type of ["dragover", "drop"]) {
  addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault(); // or the browser would leave the page for the file
    if (type === "drop") addFiles([...event.dataTransfer.files]);
  });
}

setUnsent({
  prompt: $("prompt").value || thisTab.read("unsent", ""),
  images: thisTab.read("unsentImages", []),
});
