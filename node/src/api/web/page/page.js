// Draws /api/cluster, and a job's /api/report. Other people's text only ever becomes text nodes.

const MIN_PAUSE_MS = 2000;
// A large cluster is asked for less often, so that one open tab stays under this rate.
const MAX_BYTES_PER_MS = 500;
const TIMEOUT_MS = 20000;
const FIRST_ROWS = { waiting: 15, running: 15, recent: 5, idle: 5, health: 3 };
const MORE_ROWS = 200;
const FIRST_CARDS = 48;
const BOTTLENECKS = {
  cpu: "CPU", gpu: "GPU", memory: "memory", io: "I/O", scheduling: "scheduling",
  idle_gpu: "not the GPUs, which sat idle", waiting: "something outside the job", not_enough_data: "not enough data",
};

const byId = (id) => document.getElementById(id);
const shown = { ...FIRST_ROWS };
let cluster = null;
let nodeCards = new Map();

// Building blocks

// Spells out what would hide in a line, or reorder it.
const printable = (text) =>
  String(text).replace(/[\p{Cc}\u2028-\u202e\u2066-\u2069]/gu, (it) => `\\u{${it.codePointAt(0).toString(16)}}`);

function el(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  for (const child of children.flat()) {
    if (child instanceof Node) element.append(child);
    else if (child || child === 0) element.append(printable(child));
  }
  return element;
}

function jobLink(id, className, ...children) {
  return Object.assign(el("a", className, ...children), { href: `#job=${id}` });
}

// Leaves alone the children that have not changed, and with them the reader's selection, focus and open details.
function fill(parent, children) {
  children = children.filter(Boolean);
  children.forEach((child, place) => {
    const old = parent.children[place];
    if (!old) parent.append(child);
    else if (old.tagName === "DETAILS" && old.textContent === child.textContent) return;
    else if (old.matches(".jobs, .gpus") && old.className === child.className) fill(old, [...child.children]);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  while (parent.children.length > children.length) parent.lastChild.remove();
}

function stack(parts, whole) {
  return el("div", "stack", Object.entries(parts).map(([tone, amount]) => {
    const part = el("i", tone);
    part.style.width = `${(100 * amount) / (whole || 1)}%`;
    return part;
  }));
}

function moreButton(list, count) {
  if (count <= shown[list]) return null;
  const button = el("button", "", `Show more (${(count - shown[list]).toLocaleString("en")} left)`);
  button.onclick = () => {
    shown[list] += MORE_ROWS;
    draw();
  };
  return button;
}

const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
const joined = (...parts) => parts.filter(Boolean).join(" · ");
const holderId = (holder) => (holder.task === null ? `${holder.job}` : `${holder.job}_${holder.task}`);

function sizeText(mib) {
  const [unit, letter] = mib >= 2 ** 20 ? [2 ** 20, "T"] : mib >= 1024 ? [1024, "G"] : [1, "M"];
  return `${mib / unit >= 100 ? Math.floor(mib / unit) : Math.floor((mib * 10) / unit) / 10}${letter}`;
}

function timeText(seconds) {
  seconds = Math.max(0, Math.floor(seconds));
  const parts = [[seconds / 86400, "d"], [(seconds / 3600) % 24, "h"], [(seconds / 60) % 60, "m"], [seconds % 60, "s"]];
  const first = parts.findIndex(([count]) => count >= 1);
  if (first < 0) return "0s";
  return parts.slice(first, first + 2).filter(([count]) => count >= 1).map(([count, unit]) => Math.floor(count) + unit).join("");
}

function toneOf(gpu) {
  if (gpu.idle_s !== null) return "idle";
  if (gpu.state === "busy" || gpu.state === "shared") return "busy";
  if (["faulty", "missing", "quarantined"].includes(gpu.state)) return "faulty";
  return gpu.state === "free" ? "free" : "other";
}

// The cluster

function drawFree() {
  const types = new Map();
  for (const node of cluster.nodes) {
    for (const gpu of node.gpus.filter((it) => it.state !== "kept")) {
      if (!types.has(gpu.type)) types.set(gpu.type, { tones: { free: 0, busy: 0, idle: 0, faulty: 0 }, all: 0, places: new Map() });
      const type = types.get(gpu.type);
      const tone = toneOf(gpu);
      type.all += 1;
      if (tone in type.tones) type.tones[tone] += 1;
      if (tone === "free") type.places.set(node.name, (type.places.get(node.name) ?? 0) + 1);
    }
  }
  const tile = (title, free, all, bar, note) => el("div", "card",
    el("p", "clip", title),
    el("p", "", el("strong", free ? "free toned" : "toned", free || "0"), el("span", "faint", ` of ${all}`)),
    bar,
    el("p", "faint clip", note));
  const tiles = [...types].sort((a, b) => b[1].all - a[1].all).map(([name, { tones, all, places }]) => {
    const best = [...places].sort((a, b) => b[1] - a[1]).slice(0, 4).map(([node, count]) => `${node} (${count})`);
    return tile(name, tones.free, all, stack(tones, all), best.length ? `on ${best.join(", ")}` : "none is free");
  });
  const [free, used, all, memory] = ["free_cpus", "used_cpus", "cpus", "free_mem_mib"].map((key) => sum(cluster.nodes, (it) => it[key]));
  fill(byId("free"), [...tiles, tile("cores", free, all, stack({ free, busy: used }, all), `with ${sizeText(memory)} of memory`)]);
}

function gpuCell(gpu) {
  const tone = toneOf(gpu);
  const cell = gpu.holders.length ? jobLink(holderId(gpu.holders[0]), `gpu ${tone}`) : el("i", `gpu ${tone}`);
  if (tone === "busy" && gpu.use_percent !== null) cell.style.setProperty("--use", `${gpu.use_percent}%`);
  cell.title = printable(joined(
    `GPU ${gpu.index}, ${gpu.type}: ${gpu.state}`,
    gpu.use_percent !== null && `${gpu.use_percent}% busy`,
    gpu.used_mem_mib !== null && `${sizeText(gpu.used_mem_mib)} of ${sizeText(gpu.mem_mib)}`,
    gpu.holders.map((holder) => `job ${holderId(holder)} of ${holder.user}`).join(", "),
    gpu.reason));
  return cell;
}

function drawNode(card) {
  const { node } = card;
  const types = [...new Set(node.gpus.map((gpu) => gpu.type))].join(", ");
  const state = node.state === "up" ? el("span", "faint clip", types) : el("span", `clip toned ${node.state}`, node.state.replace("_", " "));
  const meter = (text, used, all) => el("div", "", text, stack({ busy: used }, all));
  card.className = `card node ${node.state}`;
  card.title = printable(node.reason ?? "");
  fill(card, [
    el("div", "bar", el("b", "clip", node.name), state),
    el("div", "gpus", node.gpus.length ? node.gpus.map(gpuCell) : el("span", "faint", "no GPU")),
    el("div", "meters faint",
      meter(`${node.used_cpus}/${node.cpus} cores`, node.used_cpus, node.cpus),
      meter(`${sizeText(node.used_mem_mib)}/${sizeText(node.mem_mib)}`, node.used_mem_mib, node.mem_mib)),
  ]);
}

// Past the first screenful a card is drawn only while it is visible, which is what makes a thousand of them quick.
const observer = new IntersectionObserver((changes) => {
  for (const { target, isIntersecting } of changes) {
    target.isVisible = isIntersecting;
    if (isIntersecting) drawNode(target);
  }
});

function drawMap(matches, jobs) {
  const [map, hosts, earlier] = [byId("map"), new Set(jobs.flatMap((job) => job.nodes)), nodeCards];
  const nodes = cluster.nodes.filter((node) => hosts.has(node.name) || matches(node.name, node.state, ...node.gpus.map((gpu) => gpu.type)));
  nodeCards = new Map(nodes.map((node) => [node.name, Object.assign(earlier.get(node.name) ?? el("div", "card node"), { node })]));
  for (const [, card] of [...earlier].filter(([name]) => !nodeCards.has(name))) {
    observer.unobserve(card);
    card.remove();
  }
  let next = map.firstChild;
  [...nodeCards.values()].forEach((card, place) => {
    if (place < FIRST_CARDS || card.isVisible) drawNode(card);
    if (card === next) next = next.nextSibling;
    else observer.observe(map.insertBefore(card, next));
  });
}

function drawHealth() {
  const problems = cluster.problems.slice(0, shown.health).map((problem) => el("details", "card faulty",
    el("summary", "", problem.what), el("p", "faint", `Risk: ${problem.risk}`), el("p", "faint", `Try: ${problem.remedy}`)));
  const answering = cluster.nodes.filter((node) => node.state !== "down").length;
  const verdict = problems.length ? counted(cluster.problems.length, "problem") : "no problems";
  const summary = el("p", `card ${problems.length ? "" : "free"}`, `${answering} of ${counted(cluster.nodes.length, "node")} up, ${verdict}`);
  fill(byId("health"), [summary, ...problems, moreButton("health", cluster.problems.length)]);
}

function drawIdle(jobs) {
  const idle = new Map();
  for (const node of cluster.nodes) {
    for (const gpu of node.gpus.filter((it) => it.idle_s !== null)) {
      for (const { job } of gpu.holders) {
        const { count = 0, seconds = Infinity, nodes = new Set() } = idle.get(job) ?? {};
        idle.set(job, { count: count + 1, seconds: Math.min(seconds, gpu.idle_s), nodes: nodes.add(node.name) });
      }
    }
  }
  const waste = (job) => idle.get(job.id).count * idle.get(job.id).seconds;
  const holders = jobs.filter((job) => idle.has(job.id)).sort((a, b) => waste(b) - waste(a));
  const cards = holders.slice(0, shown.idle).map((job) => {
    const { count, seconds, nodes } = idle.get(job.id);
    const held = job.gpus * job.node_count * (job.tasks?.running ?? 1);
    return el("div", "card idle",
      el("div", "bar", jobLink(job.id, "clip", `${job.id} ${job.name}`), el("span", "faint clip", job.user)),
      el("p", "faint clip", `${count} of ${counted(held, "GPU")} for ${timeText(seconds)}, on ${[...nodes].join(", ")}`));
  });
  fill(byId("idle"), cards.length ? [...cards, moreButton("idle", holders.length)] : [el("p", "faint", "No job is known to be holding an idle GPU.")]);
}

function jobRow(job) {
  const size = job.gpus ? `${job.gpus} × ${job.gpu_type ?? "GPU"}` : counted(job.cpus ?? 1, "core");
  const since = job.state === "pending" ? job.submitted_ms : job.started_ms;
  const limit = job.state === "running" && job.time_limit_s && !job.tasks ? ` of ${timeText(job.time_limit_s)}` : "";
  const tasks = Object.entries(job.tasks ?? {}).map(([state, count]) => `${count} ${state}`).join(", ");
  const nodes = job.nodes.slice(0, 4).join(", ") + (job.nodes.length > 4 ? ` and ${job.nodes.length - 4} more` : "");
  return jobLink(job.id, "row",
    el("span", "faint", job.id),
    el("b", "clip", job.name),
    el("span", "clip", job.user),
    el("span", `toned ${job.state}`, job.state.replaceAll("_", " ")),
    el("span", "clip", job.node_count > 1 ? `${size}, on ${job.node_count} nodes` : size),
    el("span", "", since === null ? "" : timeText(((job.ended_ms ?? cluster.now_ms) - since) / 1000) + limit),
    el("span", "faint", joined(nodes, tasks, job.reason)));
}

function drawJobs(list, title, jobs, note, lastTitles) {
  const titles = el("div", "row titles faint", ["Job", "Name", "User", "State", "Size", ...lastTitles].map((it) => el("span", "", it)));
  const rows = jobs.length ? el("div", "card jobs", titles, jobs.slice(0, shown[list]).map(jobRow)) : el("p", "faint", "None.");
  fill(byId(list), [el("h2", "", title, el("small", "", note)), rows, moreButton(list, jobs.length)]);
}

function draw() {
  if (!cluster) return;
  const words = byId("filter").value.toLowerCase().split(/\s+/).filter(Boolean);
  const matches = (...texts) => words.every((word) => texts.some((text) => String(text ?? "").toLowerCase().includes(word)));
  const isWanted = (job) => matches(job.id, job.name, job.user, job.state, job.gpu_type, ...job.nodes);
  const jobs = cluster.jobs.filter(isWanted);
  const totals = (jobCount, taskCount, remark = "") =>
    joined(counted(jobCount, "job"), taskCount !== jobCount && counted(taskCount, "task") + remark);
  const unlisted = cluster.running_jobs + cluster.pending_jobs - cluster.jobs.length;
  drawFree();
  drawMap(matches, jobs);
  drawHealth();
  drawIdle(jobs);
  drawJobs("waiting", "Waiting", jobs.filter((job) => job.state === "pending"),
    joined(totals(cluster.pending_jobs, cluster.pending_tasks, ", counting those of arrays that are already running"), unlisted > 0 && `${unlisted} not listed`), ["Waited", "Why"]);
  drawJobs("running", "Running", jobs.filter((job) => job.state !== "pending"),
    totals(cluster.running_jobs, cluster.running_tasks), ["Time", "Where"]);
  drawJobs("recent", "Recently ended", cluster.recent.filter(isWanted), "", ["Time", "Where"]);
  byId("release").textContent = `Peerq ${cluster.release}`;
}

// One job

// The top of the plot is `full`, and each sample is as wide as its time.
function plot(title, note, samples, full, value, tone = "busy") {
  const whole = sum(samples, (sample) => sample.span_ms) || 1;
  let [x, path] = [0, "M-1,66"];
  for (const sample of samples) {
    const y = (63 - 61 * Math.min(1, (value(sample) ?? 0) / (full || 1))).toFixed(1);
    path += `V${y}H${(x += (302 * sample.span_ms) / whole).toFixed(1)}`;
  }
  const [svg, area] = ["svg", "path"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  svg.setAttribute("viewBox", "0 0 300 64");
  svg.setAttribute("preserveAspectRatio", "none");
  area.setAttribute("d", `${path}V66Z`);
  svg.append(area);
  return el("div", tone, el("div", "bar", el("b", "", title), el("span", "faint", note)), svg);
}

function plots({ samples, asked, used, gpus, peak_mem_mib }) {
  const fastest = Math.max(...samples.map((sample) => sample.io_mib_per_s));
  const ofGpu = (gpu) => {
    const memory = gpu.peak_mem_mib !== null && `${sizeText(gpu.peak_mem_mib)} of ${sizeText(gpu.share_mib ?? gpu.mem_mib)}`;
    const busy = gpu.idle ? "idle" : gpu.mean_use_percent === null ? "use not measured" : `${Math.round(gpu.mean_use_percent)}% busy`;
    return plot(`GPU ${gpu.index}`, joined(busy, memory), samples, 100, (it) => it.gpus[gpu.index]?.use_percent, gpu.idle ? "idle" : "busy");
  };
  return el("div", "plots",
    plot("Cores", `mean ${used.mean_cpus?.toFixed(1)} of ${asked.cpus}`, samples, asked.cpus, (it) => it.cpus),
    plot("Memory", `peak ${sizeText(peak_mem_mib)} of ${sizeText(asked.mem_mib)}`, samples, asked.mem_mib, (it) => it.mem_mib),
    gpus.filter((gpu) => gpu.node_rank === 0).map(ofGpu),
    fastest >= 1 && plot("Disk", `up to ${sizeText(fastest)} a second`, samples, fastest, (it) => it.io_mib_per_s));
}

function reportParts(report) {
  const job = cluster && [...cluster.jobs, ...cluster.recent].find((it) => it.id === report.id);
  const limit = report.asked.time_limit_s ? ` of ${timeText(report.asked.time_limit_s)}` : "";
  const time = report.used.seconds !== null && timeText(report.used.seconds) + limit;
  const reasons = [["Cores", "cpus"], ["Memory", "mem_mib"], ["GPUs", "gpus"], ["Time", "time_limit_s"]].filter(([, key]) => report.reasons[key]);
  return [
    el("p", "faint", joined(report.user, report.state.replaceAll("_", " "), report.nodes.join(", "), time)),
    job?.reason && el("p", "", job.reason),
    report.missing_nodes.length && el("p", "faulty toned", `The full samples are missing, because ${report.missing_nodes.join(", ")} did not answer.`),
    report.samples.length && plots(report),
    report.state !== "pending" && el("p", "", el("b", "", `Bottleneck: ${BOTTLENECKS[report.bottleneck]}`), ` (${report.evidence})`),
    report.findings.length && el("ul", "", report.findings.map((finding) => el("li", "", finding))),
    report.options && el("p", "", el("b", "", "Next time"), el("code", "", report.options)),
    reasons.length && el("ul", "faint", reasons.map(([title, key]) => el("li", "", `${title}: ${report.reasons[key]}`))),
  ];
}

const openJob = () => location.hash.match(/^#job=(\d+(?:_\d+)?)$/)?.[1];

async function drawJob() {
  const [id, dialog] = [openJob(), byId("job")];
  if (!id) return dialog.close();
  if (dialog.dataset.id !== id || !dialog.open) {
    dialog.dataset.id = id;
    byId("job-title").textContent = `Job ${id}`;
    fill(byId("report"), [el("p", "faint", "Loading…")]);
    if (!dialog.open) dialog.showModal();
  }
  try {
    const report = JSON.parse(await get(`api/report/${id}`));
    if (openJob() !== id) return;
    byId("job-title").textContent = printable(`Job ${id}: ${report.name}`);
    fill(byId("report"), reportParts(report));
  } catch (error) {
    if (openJob() === id) fill(byId("report"), [el("p", "faulty toned", error.message)]);
  }
}

// Staying live

async function get(path) {
  const response = await fetch(path, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  const text = await response.text();
  if (!response.ok) throw new Error(text.split("\n")[0]);
  return text;
}

async function refresh() {
  const text = await get("api/cluster").catch(() => null);
  document.body.classList.toggle("stale", text === null);
  if (text === null) {
    const since = cluster ? ` since ${new Date(cluster.now_ms).toLocaleTimeString()}` : "";
    byId("live").textContent = `No answer${since}; still trying`;
    return 0;
  }
  cluster = JSON.parse(text);
  const status = `Live, as seen from ${cluster.node}`;
  if (byId("live").textContent !== status) byId("live").textContent = status;
  draw();
  await drawJob();
  return text.length;
}

async function keepRefreshing() {
  for (;;) {
    const bytes = await refresh().catch(reportError);
    await new Promise((resume) => setTimeout(resume, Math.max(MIN_PAUSE_MS, (bytes ?? 0) / MAX_BYTES_PER_MS)));
    while (document.hidden) await new Promise((resume) => document.addEventListener("visibilitychange", resume, { once: true }));
  }
}

byId("filter").oninput = draw;
byId("close").onclick = () => byId("job").close();
byId("job").onclose = () => byId("job").open || history.replaceState(null, "", location.pathname + location.search);
window.onhashchange = drawJob;
keepRefreshing();
