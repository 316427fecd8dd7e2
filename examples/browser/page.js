import { evaluate, loadSession, loadTensors, rows, trainStep } from "./training.js";

const EPOCHS = 5;
const BATCH_SIZE = 32;
const CHART = { width: 640, height: 280, topLoss: 2.5 };

const button = document.querySelector("button");
const status = document.querySelector("[role=status]");

/** The loss of each step so far. */
export const losses = [];

async function main() {
  const [step, evaluation, initial, data, heldOut] = await Promise.all([
    loadSession("digits/step.onnx"),
    loadSession("digits/eval.onnx"),
    loadTensors("digits/state.safetensors"),
    loadTensors("digits/train.safetensors"),
    loadTensors("digits/held_out.safetensors"),
  ]);
  const count = data.target.dims[0];
  const steps = EPOCHS * Math.ceil(count / BATCH_SIZE);

  async function train() {
    button.disabled = true;
    losses.length = 0;
    let state = initial;
    for (let epoch = 1; epoch <= EPOCHS; epoch++) {
      for (let row = 0; row < count; row += BATCH_SIZE) {
        const result = await trainStep(step, state, rows(data, row, row + BATCH_SIZE));
        state = result.state;
        losses.push(result.loss);
        status.textContent = `Epoch ${epoch} of ${EPOCHS}: loss ${result.loss.toFixed(3)}`;
        drawCurve(steps);
        await new Promise((resolve) => setTimeout(resolve)); // lets the page paint
      }
    }
    const { accuracy } = await evaluate(evaluation, state, heldOut);
    status.textContent = `Held-out accuracy ${(100 * accuracy.data[0]).toFixed(1)}%`;
    button.disabled = false;
  }

  drawAxes(steps);
  button.onclick = () => train().catch(report);
  button.disabled = false;
  status.textContent = "Ready";
}

const across = (step, steps) => (step / steps) * CHART.width;
const down = (loss) => (1 - loss / CHART.topLoss) * CHART.height;

function drawAxes(steps) {
  let marks = "";
  for (let loss = 0; loss <= CHART.topLoss; loss += 0.5) {
    marks += `<path class="grid" d="M0 ${down(loss)}h${CHART.width}"/>`;
    marks += `<text x="-8" y="${down(loss) + 4}" text-anchor="end">${loss.toFixed(1)}</text>`;
  }
  for (let step = 0; step <= steps; step += steps / EPOCHS) {
    marks += `<text x="${across(step, steps)}" y="${down(0) + 20}" text-anchor="middle">${step}</text>`;
  }
  document.querySelector("#axes").innerHTML = marks;
}

function drawCurve(steps) {
  const points = losses.map((loss, step) => `${across(step, steps)},${down(loss)}`);
  document.querySelector("#curve").setAttribute("points", points.join(" "));
}

function report(error) {
  status.textContent = `Failed: ${error.message ?? error}`;
}

main().catch(report);
