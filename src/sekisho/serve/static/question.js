// One question, with the ways to answer it.

import { parse, post } from "./client.js";
import { $, asText, exact, h, runLink, when } from "./dom.js";

const TITLES = { approval: "Approve", uncertain: "Did this take effect?", input: "A question from" };

export function questionCard(question, me, onAnswered) {
  if (!question.can_answer) {
    return h("p.notice", {}, question.role ? `Waiting for ${question.role} to answer.` : "Waiting for an operator.");
  }
  const problem = h("p.problem", { role: "alert" });
  const controls = h("fieldset");
  const send = async (makeAnswer) => {
    const focused = document.activeElement;
    try {
      const answers = { [question.id]: makeAnswer() };
      controls.disabled = true;
      await post(`runs/${question.run_id}/answers`, { answers });
      $("spoken").textContent = "Your answer is recorded.";
      await onAnswered();
    } catch (error) {
      problem.textContent = error.message;
      controls.disabled = false;
      focused.focus();
    }
  };
  const show = (...children) => {
    problem.textContent = "";
    controls.replaceChildren(...children);
    if (controls.isConnected) controls.querySelector("input, textarea, select, button").focus();
  };
  ({ approval, uncertain, input })[question.kind](question, send, show);

  const title = `${TITLES[question.kind]} ${question.call.name}`;
  const facts = [question.user, question.role && `for ${question.role}`, question.asked && when(question.asked)];
  if (question.expires) facts.push(`expires ${when(question.expires)}`);
  const about = facts.filter(Boolean).join(" · ");
  return h(
    "article.card.question",
    { ariaLabel: title, tabIndex: -1 },
    h("h3", {}, `${TITLES[question.kind]} `, h("code", {}, question.call.name)),
    h("p.reason", {}, exact(question.reason)),
    h("dl", {}, ...Object.entries(question.call.args ?? {}).flatMap(argument)),
    controls,
    problem,
    h("footer.quiet", {}, about && h("span", {}, about), me.can_open_runs && runLink(question.run_id)),
  );
}

const argument = ([name, value]) => [h("dt", {}, exact(name)), h("dd", {}, exact(asText(value)))];
const button = (label, onclick, style = "") => h(`button${style}`, { type: "button", onclick }, label);
const row = (...buttons) => h("div.buttons", {}, ...buttons);
const field = (label, control) => h("label", {}, label, control);

function form(fields, label, submit, back) {
  const onsubmit = (event) => (event.preventDefault(), submit());
  const onkeydown = (event) => {
    if (event.key === "Escape") back();
  };
  return h("form", { onsubmit, onkeydown }, ...fields, row(h("button.primary", {}, label), button("Back", back)));
}

function rejection(send, back) {
  const reason = h("input");
  const fields = [field("Reason, which the agent is told", reason)];
  return form(fields, "Reject", () => send(() => ({ type: "reject", reason: reason.value })), back);
}

function approval(question, send, show) {
  const args = Object.entries(question.call.args ?? {});
  const choose = () =>
    show(
      row(
        button("Approve", () => send(() => ({ type: "approve" })), ".primary"),
        args.length > 0 && button("Edit", edit),
        button("Reject", () => show(rejection(send, choose))),
      ),
    );
  const edit = () => {
    const editors = args.map(([name, value]) => {
      const control = h(asText(value).includes("\n") ? "textarea" : "input", { value: asText(value) });
      return { name, control, before: control.value, isText: typeof value === "string" };
    });
    const changes = () =>
      editors
        .filter(({ control, before }) => control.value !== before)
        .map(({ name, control, isText }) => [name, isText ? control.value : fromJSON(name, control.value)]);
    const submit = () => send(() => ({ type: "approve", args: Object.fromEntries(changes()) }));
    show(form(editors.map(({ name, control }) => field(name, control)), "Approve with changes", submit, choose));
  };
  choose();
}

function uncertain(question, send, show) {
  const answer = (type) => () => send(() => ({ type }));
  show(row(button("It took effect", answer("took_effect")), button("It did not: run it again", answer("run_again"))));
}

function input(question, send, show) {
  const schema = question.schema ?? {};
  const choices = schema.enum ?? (schema.type === "boolean" ? [true, false] : null);
  const isSimple = ["string", "integer", "number"].includes(schema.type);
  const control = choices
    ? h("select", {}, ...choices.map((each) => h("option", { value: JSON.stringify(each) }, asText(each))))
    : h(isSimple ? "input" : "textarea", { required: true });
  const value = () => (schema.type === "string" && !choices ? control.value : fromJSON("The answer", control.value));
  const onsubmit = (event) => (event.preventDefault(), send(() => ({ type: "answer", value: value() })));
  const isJSON = !choices && !isSimple;
  const ask = () =>
    show(
      h(
        "form",
        { onsubmit },
        field(isJSON ? "Answer, as JSON" : "Answer", control),
        isJSON && h("details", {}, h("summary", {}, "Its schema"), h("pre", {}, asText(schema))),
        row(h("button.primary", {}, "Answer"), button("Decline", () => show(rejection(send, ask)))),
      ),
    );
  ask();
}

function fromJSON(name, text) {
  try {
    return parse(text);
  } catch {
    throw new Error(`${name} must be a number or other JSON.`);
  }
}
