// Signing in, and the page's sections: #chat/THREAD, #history, #inbox and #run/ID.

import { Chat } from "./chat.js";
import { get, newId, token } from "./client.js";
import { $, complain, h, showEach, when } from "./dom.js";
import { questionCard } from "./question.js";

const POLL_MS = 3000;
const LISTED = 100;

let me, chat, isOffline;
let inboxRequests = 0;

async function signIn() {
  try {
    me = await get("me");
  } catch (error) {
    if (error.status === 401 && !token.get()) complain(null);
    else complain(error.status === 401 ? new Error("That token is not valid.") : error);
    if (error.status === 401) token.set(null);
    $("sign-in").hidden = false;
    return $("token").select();
  }
  $("sign-in").reset();
  $("sign-in").hidden = true;
  $("nav").hidden = false;
  $("sign-out").hidden = !token.get();
  $("agent").textContent = me.agent;
  $("user").textContent = me.name;
  await route();
}

async function route() {
  if (!me) return;
  complain(null);
  const [, section = "chat", id] = location.hash.match(/^#(chat|history|inbox|run)(?:\/(.+))?$/) ?? [];
  for (const name of ["chat", "history", "inbox", "run"]) {
    $(name).hidden = name !== section;
    if ($(`to-${name}`)) $(`to-${name}`).ariaCurrent = name === section ? "page" : null;
  }
  $(section === "chat" ? "prompt" : `${section}-title`)?.focus();
  if (section === "chat") openChat(id ? decodeURIComponent(id) : (chat?.thread ?? newId()));
  if (section === "history") await showThreads();
  if (section === "run") await showRun(id);
  await refresh();
}

function openChat(thread) {
  history.replaceState(null, "", `#chat/${encodeURIComponent(thread)}`);
  if (chat?.thread === thread) return;
  chat?.leave();
  chat = new Chat(me, thread, refresh);
}

async function showThreads(before) {
  const { runs } = await get(`runs?limit=${LISTED}${before ? `&before=${before}` : ""}`);
  if (!before) $("threads").replaceChildren();
  for (const run of runs) {
    const href = `#chat/${encodeURIComponent(run.thread)}`;
    const listed = [...$("threads").children].find((link) => link.getAttribute("href") === href);
    if (listed) {
      listed.firstChild.textContent = run.prompt || listed.firstChild.textContent; // It is named by how it began.
      continue;
    }
    const about = run.status === "done" ? when(run.updated) : `${when(run.updated)} · ${run.status}`;
    $("threads").append(h("a.card.thread", { href }, h("span", {}, run.prompt), h("span.quiet", {}, about)));
  }
  if (!$("threads").children.length) $("threads").append(h("p.empty", {}, "You have had no conversation yet."));
  $("older").hidden = runs.length < LISTED;
  $("older").onclick = () => showThreads(runs.at(-1).run_id).catch(complain);
}

async function showRun(runId) {
  $("run").replaceChildren();
  const { html } = await get(`runs/${encodeURIComponent(runId)}/page`);
  const frame = h("iframe", { src: "static/frame.html", title: "The run's page" });
  frame.addEventListener("load", () => frame.contentWindow.postMessage(html, "*"), { once: true });
  $("run").replaceChildren(frame);
}

async function showInbox() {
  const number = ++inboxRequests;
  const { questions } = await get(`questions?limit=${LISTED}`);
  if (number !== inboxRequests) return; // A slow reply would bring back a question that has been answered.
  const answered = async () => {
    await refresh();
    ($("questions").firstChild ?? $("inbox-title")).focus(); // Not a button: a second Enter must approve nothing.
  };
  showEach($("questions"), questions, (each) => each.id, (each) => questionCard(each, me, answered));
  $("inbox-empty").hidden = questions.length > 0;
  $("count").hidden = questions.length === 0;
  $("count").textContent = questions.length < LISTED ? questions.length : `${LISTED}+`;
  document.title = questions.length ? `(${$("count").textContent}) ${me.agent}` : me.agent;
}

const refresh = () => Promise.all([showInbox(), $("chat").hidden || chat.refresh()]);

async function poll() {
  try {
    if (me && !document.hidden) await refresh();
    if (isOffline) complain(null);
    isOffline = false;
  } catch (error) {
    isOffline = true;
    complain(error);
  }
  setTimeout(poll, POLL_MS);
}

const attempt = (action) => (event) => {
  event.preventDefault();
  complain(null);
  action().catch(complain);
};

$("sign-in").onsubmit = attempt(() => (token.set($("token").value.trim()), signIn()));
$("sign-out").onclick = () => (token.set(null), location.replace(location.pathname));
$("composer").onsubmit = attempt(() => chat.send());
$("stop").onclick = attempt(() => chat.stop());
$("new").onclick = () => (location.hash = `#chat/${newId()}`);
$("prompt").onkeydown = (event) => {
  // Enter also confirms a word in an input method, as for Japanese. Safari reports that only by the key's code.
  const isComposing = event.isComposing || event.keyCode === 229;
  if (event.key === "Enter" && !event.shiftKey && !isComposing) $("composer").onsubmit(event);
};
addEventListener("hashchange", () => route().catch(complain));
signIn().catch(complain).then(() => setTimeout(poll, POLL_MS));
