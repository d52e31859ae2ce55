"""Tools to make runs with, and ways to read a page."""

from sekisho import Context, tool

HOSTILE = """</script></pre></title>"'><img src=x onerror="window.broken=1"><script>window.broken=1</script><!--"""

SETTLE = """async () => {
  const isDrawn = (batch) => batch.firstElementChild.checkVisibility({ contentVisibilityAuto: true });
  const view = () => [scrollY, document.body.scrollHeight, ...[...document.querySelectorAll(".batch")].map(isDrawn)];
  for (let last, stillFrames = 0; stillFrames < 8; ) {
    await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
    stillFrames = last === (last = String(view())) ? stillFrames + 1 : 0;
  }
}"""


@tool(effect="read", evaluation="Check it.")
def look(key: str) -> str:
    """Look something up."""
    return f"The value of {key}. " * 10


@tool
def pay(amount: int) -> str:
    """Pay."""
    return "Paid."


@pay.guard
def limit(amount: int, ctx: Context) -> None:
    if amount > 1000:
        ctx.deny("Far too much.")
    if amount > 100:
        ctx.require_approval("A large sum.")


def settled(tab):
    """A long timeline's rows are drawn some frames after they come into view. Until then they have no text or place."""
    tab.evaluate(SETTLE)
    return tab


def top_of(tab, selector):
    return settled(tab).locator(selector).bounding_box()["y"]


def figures(tab):
    return dict(zip(*(tab.locator(f".figures {tag}").all_inner_texts() for tag in ("dt", "dd")), strict=True))


def titles(tab):
    shown = "all => all.filter(each => !each.closest('[hidden]')).map(each => each.textContent)"
    return tab.eval_on_selector_all(".title", shown)
