// The JavaScript worker's loop. Jobs arrive on stdin and reports leave on descriptor 3, one JSON object a line.
// Code runs in V8's REPL mode, which gives top-level await, redeclaration and the value of the last expression.
import { Buffer } from "node:buffer";
import inspector from "node:inspector";
import { createRequire } from "node:module";
import process from "node:process";
import { setImmediate } from "node:timers";
import v8 from "node:v8";

const MAX_VALUE = 1 << 20, MAX_TEXT = 20_000, MAX_DEPTH = 100, MAX_CALL = 4 << 20;
const OWN_FRAME = /<anonymous>(?=:\d)/;
const STUCK = { status: "error", error: "The program awaits a promise that can never settle." };
const { parse, stringify } = JSON;
const reports = Deno.openSync("/dev/fd/3", { write: true });
const session = new inspector.Session();
session.connect();

class ToolError extends Error {
  name = "ToolError";
}
class Exit extends Error {}

const unsettled = new Set();
let job = null;

function ask(message) {
  let unsent = Buffer.from(stringify(message) + "\n");
  while (unsent.length) unsent = unsent.subarray(reports.writeSync(unsent));
  const chunks = [];
  do {
    const chunk = Buffer.allocUnsafe(1 << 16);
    chunks.push(chunk.subarray(0, Deno.stdin.readSync(chunk) ?? quit(0)));
  } while (chunks.at(-1).at(-1) !== 10);
  return parse(Buffer.concat(chunks).toString());
}

// Tools answer at once, so a program may await them or not.
function bind(name, parameters) {
  return (...values) => {
    const [first] = values;
    const named = values.length === 1 && first?.constructor === Object &&
      (parameters.length !== 1 || Object.keys(first).every((key) => key === parameters[0]));
    if (!named && values.length > parameters.length) {
      throw new TypeError(`${name}() takes the arguments {${parameters.join(", ")}}`);
    }
    const text = stringify(named ? first : Object.fromEntries(values.map((value, at) => [parameters[at], value])));
    if (Buffer.byteLength(text) > MAX_CALL) throw new ToolError(`The arguments of ${name}() exceed 4 MB.`);
    const answer = ask({ type: "call", name, arguments: parse(text) });
    if (answer.interrupt) {
      if (job) job.interrupted = true;
      throw new Exit();
    }
    if ("error" in answer) throw new ToolError(answer.error);
    return answer.result;
  };
}

function clip(text) {
  const over = text.length - MAX_TEXT, half = MAX_TEXT / 2;
  const gap = `\n[... ${over} characters left out ...]\n`;
  return (over > 0 ? text.slice(0, half) + gap + text.slice(-half) : text).toWellFormed();
}

function isJson(value, depth, room) {
  room.left -= typeof value === "string" ? value.length + 1 : 4;
  if (room.left < 0 || depth < 0) return false;
  if (typeof value === "string") return value.isWellFormed();
  if (value === null || typeof value === "boolean" || Number.isFinite(value)) return true;
  if (Array.isArray(value)) return value.findIndex((each) => !isJson(each, depth - 1, room)) < 0;
  if (typeof value !== "object" || ![Object.prototype, null].includes(Object.getPrototypeOf(value))) return false;
  return Object.entries(value).every((entry) => isJson(entry, depth, room));
}

function plain(value) {
  if (value === undefined || isJson(value, MAX_DEPTH, { left: MAX_VALUE })) return value;
  return clip(typeof value === "string" ? value : Deno.inspect(value));
}

function failure(error) {
  if (error instanceof Exit) return error.message ? { status: "error", error: error.message } : { status: "ok" };
  if (!(error instanceof Error)) return { status: "error", error: clip(`Uncaught ${Deno.inspect(error)}`) };
  const lines = String(error.stack ?? error).split("\n")
    .filter((line) => !/^\s+at /.test(line) || OWN_FRAME.test(line))
    .map((line) => line.replace(OWN_FRAME, "<code>"));
  return { status: /allocation failed/.test(error.message) ? "memory" : "error", error: clip(lines.join("\n")) };
}

function post(method, parameters) {
  return new Promise((resolve, reject) => {
    session.post(method, parameters, (error, result) => error ? reject(new Error(error.message)) : resolve(result));
  });
}

// The inspector hands back a description of a value. This fetches the value itself, boxed against being awaited.
async function unwrap({ objectId, value, unserializableValue }) {
  if (!objectId) return [unserializableValue ? (0, eval)(unserializableValue) : value];
  const functionDeclaration = "function () { 'use strict'; globalThis[Symbol.for('sekisho')] = [this]; }";
  await post("Runtime.callFunctionOn", { objectId, functionDeclaration });
  return globalThis[Symbol.for("sekisho")];
}

// A script cannot hold import statements, yet models write them.
function withDynamicImports(code) {
  return code.replace(/^import\s+([\w$*\s{},]+?)\s*from\s*(["'][^"'\n]+["']);?/gm, (_, names, source) => {
    const whole = names.match(/^\*\s*as\s+(\S+)$/)?.[1];
    const parts = names.replace(/^([\w$]+)/, "default: $1").replace(/[{}]/g, "").replace(/\s+as\s+/g, ": ");
    return `var ${whole ?? `{${parts}}`} = await import(${source});`;
  });
}

async function evaluate(expression) {
  // Were the program's promise collected unsettled, the inspector would say so from inside the collector, and kill V8.
  // It is among the first few that the evaluation makes, so those are held.
  const held = [];
  const stop = v8.promiseHooks.onInit((promise) => held.length < 8 ? held.push(promise) : stop());
  const evaluation = post("Runtime.evaluate", { expression, replMode: true, objectGroup: "job" });
  stop();
  unsettled.add(held);
  const { result, exceptionDetails } = await evaluation;
  unsettled.delete(held);
  const [value] = await unwrap(exceptionDetails?.exception ?? result);
  session.post("Runtime.releaseObjectGroup", { objectGroup: "job" });
  if (!exceptionDetails) return value;
  if (value instanceof SyntaxError && !OWN_FRAME.test(value.stack)) {
    if (withDynamicImports(expression) !== expression) return evaluate(withDynamicImports(expression));
    value.stack = `${value}\n    at <anonymous>:${exceptionDetails.lineNumber + 1}:${exceptionDetails.columnNumber + 1}`;
  }
  throw value;
}

async function run({ code, inputs, tools }) {
  const mine = job = { outcome: STUCK };
  try {
    Object.assign(globalThis, inputs);
    for (const [name, { parameters }] of Object.entries(tools)) globalThis[name] = bind(name, parameters);
    const value = await evaluate(code);
    mine.outcome = { status: "ok", value: plain(value) };
  } catch (error) {
    if (job === mine) fail(error);
  }
}

// An interrupted program is left to run out, or its timers would go on calling tools in the next one's name.
function fail(error) {
  if (!job?.interrupted) finish(failure(error));
}

function finish(outcome) {
  if (!job) return;
  job = null;
  const next = ask({ type: "done", ...outcome });
  setImmediate(() => run(next));
}

const quit = Deno.exit;
const exit = (code) => {
  throw new Exit(code ? `Exit status ${code}.` : "");
};
process.exit = exit;
Object.defineProperty(Deno, "exit", { value: exit });
Object.assign(globalThis, { ToolError, Buffer, require: createRequire(`${Deno.cwd()}/`), module: { exports: {} } });

// As under Node, a program is over when no timer or promise is left, or at its first uncaught error.
for (const type of ["beforeunload", "error", "unhandledrejection"]) {
  addEventListener(type, (event) => {
    event.preventDefault();
    if (type === "beforeunload") finish(job?.outcome);
    else fail(event.error ?? event.reason);
  });
}
run(ask({ type: "ready" }));
