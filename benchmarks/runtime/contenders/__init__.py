"""Each module has `build(url, job)`, which gives an async function from a prompt to the answer."""
