// A table that is wider than the screen says so, and the keyboard can scroll it.
const widths = new ResizeObserver((entries) => {
  for (const { target } of entries) {
    const overflows = target.scrollWidth > target.clientWidth;
    target.classList.toggle("overflows", overflows);
    target.tabIndex = overflows ? 0 : -1;
  }
});
document.querySelectorAll(".scrolls").forEach((box) => widths.observe(box));

// Paper cannot be unfolded.
addEventListener("beforeprint", () => document.querySelectorAll("details.printed").forEach((folded) => (folded.open = true)));
