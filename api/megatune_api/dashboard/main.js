// Picks the page for the address after the #.

import { Page } from "./page.js";
import { comparePage } from "./pages/compare.js";
import { jobPage } from "./pages/job.js";
import { jobsPage } from "./pages/jobs.js";
import { newJobPage } from "./pages/new-job.js";
import { signInPage } from "./pages/sign-in.js";
import { workersPage } from "./pages/workers.js";
import { showTopBar } from "./parts/top-bar.js";
import { apiKey } from "./session.js";

const ROUTES = [
  [/^#\/jobs\/([\w-]+)$/, jobPage],
  [/^#\/compare\/([\w,-]+)$/, comparePage],
  [/^#\/new$/, newJobPage],
  [/^#\/workers$/, workersPage],
  [/^/, jobsPage],
];

const main = document.querySelector("main");
let page;

function route(event) {
  page?.close();
  page = new Page(main);
  showTopBar();
  if (!apiKey()) return signInPage(page, event?.detail);

  const [pattern, open] = ROUTES.find(([pattern]) => pattern.test(location.hash));
  open(page, pattern.exec(location.hash)[1]);
  if (event) {
    scrollTo(0, 0);
    main.focus({ preventScroll: true });
  }
}

addEventListener("hashchange", route);
addEventListener("sessionchange", route);
document.addEventListener("visibilitychange", () => page.refresh());
route();
