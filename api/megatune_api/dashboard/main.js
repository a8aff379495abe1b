// Picks the page for the address after the #.

import { get } from "./api.js";
import { Page } from "./page.js";
import { comparePage } from "./pages/compare.js";
import { evaluationPage } from "./pages/evaluation.js";
import { evaluationsPage } from "./pages/evaluations.js";
import { exportPage } from "./pages/export.js";
import { exportsPage } from "./pages/exports.js";
import { filesPage } from "./pages/files.js";
import { jobPage } from "./pages/job.js";
import { jobsPage } from "./pages/jobs.js";
import { newEvaluationPage } from "./pages/new-evaluation.js";
import { newExportPage } from "./pages/new-export.js";
import { newJobPage } from "./pages/new-job.js";
import { signInPage } from "./pages/sign-in.js";
import { workersPage } from "./pages/workers.js";
import { showTopBar } from "./parts/top-bar.js";
import { currentSession } from "./session.js";

const ROUTES = [
  [/^#\/jobs\/([\w-]+)$/, jobPage],
  [/^#\/compare\/([\w,-]+)$/, comparePage],
  [/^#\/new$/, newJobPage],
  [/^#\/evaluations\/new$/, newEvaluationPage],
  [/^#\/evaluations\/([\w-]+)$/, evaluationPage],
  [/^#\/evaluations/, evaluationsPage],
  [/^#\/exports\/new\/([\w-]+)$/, newExportPage],
  [/^#\/exports\/([\w-]+)$/, exportPage],
  [/^#\/exports/, exportsPage],
  [/^#\/files/, filesPage],
  [/^#\/workers$/, workersPage],
  [/^/, jobsPage],
];

const main = document.querySelector("main");
let current;

function route(event) {
  current?.close();
  const page = (current = new Page(main));
  const session = currentSession();
  showTopBar();
  if (!session.key) return signInPage(page, event?.detail);

  if (event) main.focus({ preventScroll: true });
  const [pattern, open] = ROUTES.find(([pattern]) => pattern.test(location.hash));
  const [, id] = pattern.exec(location.hash);
  const start = async () => {
    session.project ??= (await get("project")).id;
    showTopBar();
    if (page.isOpen) open(page, id);
  };
  page.poll(start, { once: true });
}

addEventListener("hashchange", route);
addEventListener("sessionchange", route);
document.addEventListener("visibilitychange", () => current.refresh());
route();
