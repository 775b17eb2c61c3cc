// Keeps the end of the conversation in sight, until the reader scrolls up.

const NEAR_THE_END = 8;
const scroller = document.querySelector("#scroller");
const turns = document.querySelector("#turns");
let following = true;
let lastTop = 0;

export function scrollToEnd() {
  following = true;
  scroller.scrollTop = turns.children.length ? scroller.scrollHeight : 0;
}

scroller.addEventListener("scroll", () => {
  const { scrollTop, scrollHeight, clientHeight } = scroller;
  // Text may have been added since the page scrolled itself, so only a move upwards lets go.
  if (scrollHeight - scrollTop - clientHeight < NEAR_THE_END) following = true;
  else if (scrollTop < lastTop) following = false;
  lastTop = scrollTop;
});

const observer = new ResizeObserver(() => following && scrollToEnd());
observer.observe(scroller);
observer.observe(turns);
