// Shows one explained step at a time. Text enters the page through append() only, so none of it is read as markup.
"use strict";

const runs = JSON.parse(document.getElementById("data").textContent);
const runChoice = document.getElementById("run");
const stepChoice = document.getElementById("steps");
const examples = document.getElementById("examples");
const tooltip = document.getElementById("tooltip");

// Create an element with a class, and with children that are nodes or plain text.
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

// Format a probability as a percentage, without rounding a tiny one to 0.
const percent = share => (share > 0 && share < 0.001 ? "<0.1" : (100 * share).toFixed(1)) + "%";
// Make a token's spaces and control characters visible.
const visible = text => JSON.stringify(text).slice(1, -1).replaceAll('\\"', '"').replaceAll(" ", "␣");

// Show the tooltip of a token beside `anchor`: its probabilities, and the tokens that the teacher prefers.
function explain(token, anchor) {
  const divergence = "divergence" in token ? ` divergence ${token.divergence}` : "";
  tooltip.replaceChildren(element("p", "", element("code", "", visible(token.text)), element("b", "", divergence)));
  const chances = ["student", "teacher"].filter(side => side in token).map(side => `${side} ${percent(token[side])}`);
  tooltip.append(element("p", "muted", chances.length ? chances.join(" · ") : "It was not trained on."));
  if (token.preferred) {
    const rows = token.preferred.map(([text, share]) => {
      const bar = element("i", "");
      bar.style.width = `${100 * share}%`;
      const name = element("td", "", element("code", "", visible(text)));
      return element("tr", "", name, element("td", "bar", bar), element("td", "number", percent(share)));
    });
    tooltip.append(element("p", "", "The teacher prefers"), element("table", "", ...rows));
  }
  tooltip.hidden = false;
  const box = anchor.getBoundingClientRect();
  const below = box.bottom + 8 + tooltip.offsetHeight < innerHeight;
  tooltip.style.left = `${scrollX + Math.max(0, Math.min(box.left, innerWidth - tooltip.offsetWidth - 24))}px`;
  tooltip.style.top = `${scrollY + (below ? box.bottom + 8 : box.top - 8 - tooltip.offsetHeight)}px`;
}

// Render a token, shaded by its divergence. `darkest` is the divergence that gets the full shade.
function tokenView(token, darkest) {
  // Control characters have no width to shade or to point at.
  const text = token.text.replace(/[\x00-\x08\x0b-\x1f]/g, control => String.fromCharCode(0x2400 + control.charCodeAt(0)));
  const view = element("span", "token", text.replaceAll("\n", "↵\n"));
  const heat = Math.min(1, Math.sqrt(Math.abs(token.divergence ?? 0) / darkest));
  view.style.backgroundColor = `rgb(var(--heat) / ${0.75 * heat})`;
  view.tabIndex = 0;
  view.onmouseenter = view.onfocus = () => explain(token, view);
  view.onmouseleave = view.onblur = () => (tooltip.hidden = true);
  return view;
}

// Render the pictures at these indices of `pictures`. A click enlarges one.
function pictureViews(numbers, pictures, description) {
  return numbers.map(number => {
    const image = element("img", "");
    image.src = `data:image/jpeg;base64,${pictures[number]}`;
    image.alt = description;
    image.onclick = () => image.classList.toggle("large");
    return image;
  });
}

// Render an episode's opening or an observation. `part` is the episode or the turn that lists its pictures.
function observationView(title, texts, part, pictures) {
  const unshown = part.images - part.pictures.length;
  const heading = element("div", "muted", title, unshown ? ` · ${unshown} image(s) not shown` : "");
  const words = element("div", "", heading, ...texts.map(text => element("div", "prompt", text)));
  return element("div", "observation side", ...pictureViews(part.pictures, pictures, "What the student observed"), words);
}

// Render a tool call, with whether it succeeded.
function callView(call) {
  let outcome = call.failed ? "failed" : "succeeded";
  if (call.failed === null) outcome = "not run";
  const view = element("div", call.failed ? "call failed" : "call", element("b", "", `Call ${outcome}`), " ");
  view.append(element("code", "", `${call.name} ${call.arguments}`));
  if (call.problem) view.append(` · ${call.problem}`);
  return view;
}

// Render one turn of an episode: its already rendered `tokens`, its calls and its observation.
function turnView(turn, tokens, pictures) {
  const heading = element("div", "muted", element("b", "", `Turn ${turn.number}`));
  if (turn.finish_reason === "length") heading.append(" · cut off");
  if (turn.tokens > tokens.length) heading.append(` · the first ${tokens.length} of ${turn.tokens} tokens`);
  if (turn.all_calls > turn.calls.length) heading.append(` · the first ${turn.calls.length} of ${turn.all_calls} calls`);
  const view = element("div", "turn", heading, element("div", "completion", ...tokens), ...turn.calls.map(callView));
  if (turn.observation.length) {
    view.append(observationView(`Observation · ${turn.observation_tokens} tokens`, turn.observation, turn, pictures));
  }
  return view;
}

const ENDINGS = {
  stop_id: "The student ended the episode",
  stop_string: "The student ended the episode with a stop string",
  environment: "The environment ended the episode",
  turns: "The episode reached rollout.max_turns",
  length: "The episode ran out of tokens",
};

// Render an episode turn by turn, and how it ended. `tokens` are the rendered tokens of all shown turns, in order.
function episodeView(episode, tokens, pictures) {
  const view = element("div", "episode");
  if (episode.opening) view.append(observationView("Opening, added to the prompt", [episode.opening], episode, pictures));
  let start = 0;
  let previous = 0;
  for (const turn of episode.turns) {
    const skipped = turn.number - previous - 1;
    if (skipped) view.append(element("div", "muted skipped", `${skipped} turn(s) not shown`));
    view.append(turnView(turn, tokens.slice(start, start + turn.shown_tokens), pictures));
    start += turn.shown_tokens;
    previous = turn.number;
  }
  const reward = episode.reward === null ? "" : ` · the environment's reward is ${+episode.reward.toPrecision(3)}`;
  view.append(element("div", "ending", ENDINGS[episode.finish_reason], reward));
  return view;
}

// Render a sample, an episode or a demonstration, under a line with its grade.
function completionView(completion, pictures, darkest) {
  let title = completion.episode ? "Episode" : "Sample";
  if (completion.reference) title = "Reference";
  const facts = element("div", "muted", title);
  if ("correct" in completion) {
    const verdict = completion.correct ? "right" : "wrong";
    facts.append(" · ", element("span", verdict, verdict));
  }
  if ("reward" in completion) facts.append(` · reward ${+completion.reward.toPrecision(3)}`);
  if (completion.route) facts.append(` · route ${completion.route}`);
  const tokens = completion.tokens.map(token => tokenView(token, darkest));
  if (completion.episode) return element("div", "reply", facts, episodeView(completion.episode, tokens, pictures));
  if (completion.length > completion.tokens.length) {
    facts.append(` · the first ${completion.tokens.length} of ${completion.length} tokens`);
  }
  return element("div", "reply", facts, element("div", "completion", ...tokens));
}

// Render a prompt, and highlight what lies between the start and the end that it shares with `otherText`.
function promptView(text, otherText) {
  const words = text.split(/(\s+)/); // the group keeps the white space as items
  const otherWords = otherText.split(/(\s+)/);
  const shorterLength = Math.min(words.length, otherWords.length);

  let prefixLength = 0;
  while (prefixLength < shorterLength && words[prefixLength] === otherWords[prefixLength]) prefixLength++;
  let suffixLength = 0;
  while (suffixLength < shorterLength - prefixLength && words.at(-1 - suffixLength) === otherWords.at(-1 - suffixLength)) {
    suffixLength++;
  }

  const suffixStart = words.length - suffixLength;
  const prefix = words.slice(0, prefixLength).join("");
  const difference = words.slice(prefixLength, suffixStart).join("");
  const suffix = words.slice(suffixStart).join("");
  return element("div", "prompt", prefix, element("mark", "", difference), suffix);
}

// Render the prompt that the student or the teacher saw, marking where it differs from the student's.
function sideView(name, side, student, pictures) {
  const images = pictureViews(side.pictures, pictures, `What the ${name.toLowerCase()} was shown`);
  const more = side.media > images.length ? `, ${side.media} images and videos` : "";
  const heading = element("div", "", element("b", "", name), element("span", "muted", ` · ${side.tokens} tokens${more}`));
  return element("div", "side", ...images, element("div", "", heading, promptView(side.prompt, student.prompt)));
}

// Render the card of an example: both prompts, the gold answer and the completions.
function exampleView(example, pictures, darkest) {
  const sides = element("div", "sides", sideView("Student", example.student, example.student, pictures));
  if (example.teacher) sides.append(sideView("Teacher", example.teacher, example.student, pictures));
  const answer = element("span", "muted", example.answer ? ` · answer: ${example.answer}` : "");
  const completions = example.completions.map(completion => completionView(completion, pictures, darkest));
  return element("article", "card example", element("b", "", example.id), answer, sides, ...completions);
}

// Build the step buttons of the selected run, and show its last explained step.
function showRun() {
  const steps = runs[runChoice.selectedIndex].steps;
  // One scale for the whole run, so that later steps look paler as the student learns. Outliers do not set it.
  const divergences = steps
    .flatMap(step => step.examples.flatMap(example => example.completions.flatMap(completion => completion.tokens)))
    .map(token => Math.abs(token.divergence ?? 0))
    .filter(Boolean)
    .sort((first, second) => first - second);
  const darkest = divergences[Math.floor(0.98 * divergences.length)] ?? 1;
  document.getElementById("darkest").replaceChildren(`${+darkest.toPrecision(2)}`);
  const buttons = steps.map(step => {
    const button = element("button", "", `${step.step}`);
    button.onclick = () => {
      buttons.forEach(other => other.setAttribute("aria-pressed", other === button));
      examples.replaceChildren(...step.examples.map(example => exampleView(example, step.pictures, darkest)));
    };
    return button;
  });
  stepChoice.replaceChildren(...buttons);
  buttons.at(-1).click();
}

runChoice.append(...runs.map(run => element("option", "", run.name)));
runChoice.onchange = showRun;
showRun();
