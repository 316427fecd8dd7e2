// Usage: node drive.cjs CHROMIUM URL [SCREENSHOT]
// Opens the page, presses its button, and prints what came of it as JSON.
const { chromium } = require("../../examples/browser/node_modules/playwright-core");

async function main(executablePath, url, screenshot) {
  const browser = await chromium.launch({ executablePath, args: ["--disable-gpu", "--disable-quic"] });
  try {
    const page = await browser.newPage({ viewport: { width: 800, height: 680 } });
    const requests = [];
    page.setDefaultTimeout(120_000);
    page.on("request", (request) => requests.push(request.url()));
    page.on("pageerror", (error) => console.error(error));
    const status = page.getByRole("status");

    await page.goto(url);
    await status.filter({ hasText: /Ready|Failed/ }).waitFor();
    if ((await status.textContent()) === "Ready") await page.getByRole("button").click();
    await status.filter({ hasText: /accuracy|Failed/ }).waitFor();

    if (screenshot) await page.screenshot({ path: screenshot });
    const seen = await page.evaluate(async () => ({
      losses: (await import("./page.js")).losses,
      points: document.querySelector("#curve").points.length,
    }));
    console.log(JSON.stringify({ ...seen, status: await status.textContent(), requests }));
  } finally {
    await browser.close();
  }
}

main(...process.argv.slice(2));
