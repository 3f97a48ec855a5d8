import pytest

from tests.editor import Editor


@pytest.fixture
async def editor(project):
    started = await Editor(project.root).start(project.cache.folder)
    yield started
    await started.stop()
