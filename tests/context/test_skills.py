import pytest

from sekisho import Agent, DefinitionError
from sekisho.context import Skills
from sekisho.sandbox import Shell
from sekisho.testing import ScriptedModel, call


def skill(folder, header="name: release\ndescription: Cut a release.", body="Run scripts/bump.sh."):
    (folder / "scripts").mkdir(parents=True)
    (folder / "SKILL.md").write_text(f"---\n{header}\n---\n{body}\n")
    return folder


def test_a_skill_is_read_on_demand_and_its_script_runs_confined(tmp_path):
    folder = skill(tmp_path / "skills/release")
    (tmp_path / "secret").write_text("canary")
    (folder / "scripts/bump.sh").write_text(f"echo bumped; cat {tmp_path}/secret")
    skills = Skills(tmp_path / "skills")
    model = ScriptedModel(
        call("load_skill", name="release"), call("shell", command=f"sh {folder}/scripts/bump.sh"), "."
    )
    shell = Shell(read=skills.folders)
    Agent(model, tools=[shell], context=[skills]).run("Release.")
    shell.close()
    first, second, third = model.requests
    assert first.instructions.endswith("- release: Cut a release.") and "bump.sh" not in first.instructions
    assert "Run scripts/bump.sh." in second.messages[-1].text and str(folder) in second.messages[-1].text
    assert "bumped" in third.messages[-1].text and "canary" not in third.messages[-1].text


@pytest.mark.parametrize(
    "written", ["It's: so", '"It\'s: so"', "'It''s: so'", ">-\n  It's:\n  so\nlicense: MIT", "|\r\n  It's: so"]
)
def test_a_description_in_each_of_yamls_forms(tmp_path, written):
    model = ScriptedModel("Hello.")
    Agent(model, context=[Skills(skill(tmp_path / "a", f"description: {written}"))]).run("Hi.")
    assert model.requests[0].instructions.endswith("\n- a: It's: so")


@pytest.mark.parametrize("file", ["../secret", "link", ".env", "scripts", "a\0"])
def test_only_the_skills_own_files_are_read(tmp_path, file):
    folder = skill(tmp_path / "release")
    for path in (tmp_path / "secret", folder / ".env"):
        path.write_text("canary")
    (folder / "link").symlink_to(tmp_path / "secret")
    model = ScriptedModel(call("load_skill", name="release", file=file), "No.")
    Agent(model, context=[Skills(folder)]).run("Read.")
    result = model.requests[1].messages[-1]
    assert result.status == "error" and "canary" not in result.text


def test_a_broken_skill_is_left_out_and_a_missing_folder_is_an_error(tmp_path, caplog):
    skill(tmp_path / "broken", "name: broken")
    assert Skills(tmp_path).tools == () and "description" in caplog.text
    with pytest.raises(DefinitionError, match="not a folder"):
        Skills(tmp_path / "none")
