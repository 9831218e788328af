// Not a module, so that it runs before the first paint.
{
  const root = document.documentElement;
  document.addEventListener("click", (event) => {
    if (event.target.id !== "theme") return;
    const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    const next = (root.dataset.theme || system) === "dark" ? "light" : "dark";
    // Choosing the system's theme goes back to following it.
    root.dataset.theme = next === system ? "" : next;
    localStorage.setItem("loadstone-theme", root.dataset.theme);
  });
  root.dataset.theme = localStorage.getItem("loadstone-theme") ?? "";
}
