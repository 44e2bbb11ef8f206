const gone = Object.assign(document.createElement("p"), {
  id: "gone",
  textContent: "The run does not answer. If it is over, its last page is in its checkpoint directory.",
});

async function refresh() {
  try {
    const reply = await fetch(location.href, { cache: "no-store", signal: AbortSignal.timeout(10000) });
    const page = new DOMParser().parseFromString(await reply.text(), "text/html");
    if (!page.getElementById("tasks")) throw new Error("another page has taken its place");
    gone.remove();
    if (getSelection().isCollapsed) { // someone may be copying
      for (const log of document.querySelectorAll("details[open]")) page.getElementById(log.id)?.setAttribute("open", "");
      document.querySelector("main").replaceWith(page.querySelector("main"));
      document.title = page.title;
    }
  } catch (error) {
    gone.title = error.message;
    document.body.prepend(gone);
  }
  setTimeout(refresh, 2000);
}

setTimeout(refresh, 2000);
