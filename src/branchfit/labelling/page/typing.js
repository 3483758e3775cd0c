// What keys and clicks mean, on any keyboard, and names as a search compares them. `matching.py` folds texts alike.
const OPTIONAL_MARKS = /[\u00ad\u0300-\u036f\u0591-\u05bd\u05bf\u05c1\u05c2\u05c7\u0610-\u061a\u061c\u0640\u064b-\u065f\u0670\u06d6-\u06ed\u200b-\u200f\u202a-\u202e\u2066-\u2069]/g;
const USUAL_LETTERS = { "\u0671": "\u0627", "\u0649": "\u064a", "\u0629": "\u0647", "\u06cc": "\u064a", "\u06a9": "\u0643" };
const DOUBLE_CLICK_MS = 250;
const DOUBLE_CLICK_PIXELS = 24;

// Unicode keeps each script's digits in a run from 0 to 9.
function digitOf(key) {
  const isDigit = (text) => /^\p{Nd}$/u.test(text);
  if (!isDigit(key)) return null;
  let before = 0;
  while (isDigit(String.fromCodePoint(key.codePointAt(0) - before - 1))) before++;
  return before % 10;
}

// On a keyboard with no Latin letters, a shortcut is the key in the same place.
function letterOf({ key, code }) {
  const isAscii = /^[ -~]*$/.test(key);
  return (isAscii ? key : (code.match(/^Key(.)$/)?.[1] ?? key)).toLowerCase();
}

function folded(text) {
  const bare = text.normalize("NFKD").toLowerCase().replace(OPTIONAL_MARKS, "");
  return [...bare].map((letter) => USUAL_LETTERS[letter] ?? digitOf(letter) ?? letter).join("").normalize("NFC");
}

// The second click of a pair would land on a text or a row that has only just appeared. Some phones count no taps.
let lastClick;

addEventListener(
  "click",
  (event) => {
    if (!event.detail || !event.target.closest("button, #options")) return;
    const isNear = lastClick && Math.hypot(event.clientX - lastClick.clientX, event.clientY - lastClick.clientY) < DOUBLE_CLICK_PIXELS;
    const isSecond = event.detail > 1 || (isNear && event.timeStamp - lastClick.timeStamp < DOUBLE_CLICK_MS);
    lastClick = event;
    if (!isSecond) return;
    event.preventDefault();
    event.stopPropagation();
  },
  { capture: true },
);
