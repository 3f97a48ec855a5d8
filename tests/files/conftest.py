import pytest
from pytest_lsp import client_capabilities

from qdqlint.cli import running
from qdqlint.cli.main import main
from tests.editor import Editor


@pytest.fixture
async def start_editor(project):
    """VS Code, or an editor that differs from it in these ways."""
    editors = []

    async def start(encoding="utf-16", versions=True, resolves=True, root=project.root, settings=None):
        capabilities = client_capabilities("visual-studio-code")
        capabilities.general.position_encodings = [encoding]
        capabilities.workspace.workspace_edit.document_changes = versions
        if not resolves:
            capabilities.text_document.code_action.resolve_support = None
        editors.append(editor := Editor(root))
        await editor.start(project.cache.folder, settings, capabilities=capabilities)
        assert editor.initialized.capabilities.position_encoding == encoding
        return editor

    yield start
    for editor in editors:
        await editor.stop()


@pytest.fixture
def qdqlint(project, monkeypatch, capsysbinary):
    """The command line in this process. Returns the exit status, stdout and stderr."""
    project.write("pyproject.toml", "[tool.qdqlint]\nenv = { PYTEST_CURRENT_TEST = '' }\n")
    monkeypatch.chdir(project.root)
    monkeypatch.setattr(running, "Cache", lambda: project.cache)  # A new environment takes a new worker.
    monkeypatch.delenv("GITHUB_WORKSPACE", raising=False)

    def run(*arguments):
        status = main(arguments)
        return status, *(each.decode(errors="surrogateescape") for each in capsysbinary.readouterr())

    return run
