import { once } from "node:events";

// The test kills and restarts the server between this line of output and the next line of input.
export async function restart() {
  console.log("paused");
  await once(process.stdin, "data");
  process.stdin.destroy();
}
