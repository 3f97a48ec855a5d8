-- Does what a user would, and prints what Neovim showed as JSON. Usage: nvim -l neovim_user.lua PATIENCE_S
local seen = {}

local function await(what, condition)
  local is_met, result = vim.wait(tonumber(arg[1]) * 1000, function()
    local value = condition()
    return value and true or false, value
  end, 100)
  assert(is_met, "Timed out waiting for " .. what)
  return result
end

local function text_of(buffer)
  return table.concat(vim.api.nvim_buf_get_lines(buffer, 0, -1, false), "\n")
end

local function await_server()
  await("the server to attach", function()
    return vim.fn.exists(":QdqAnalyze") == 2
  end)
end

local function hover()
  vim.lsp.buf.hover()
  local window = await("the hover", function()
    return vim.b.lsp_floating_preview
  end)
  local text = text_of(vim.api.nvim_win_get_buf(window))
  vim.api.nvim_win_close(window, true)
  return text
end

vim.cmd.edit("model.py")
await_server()
vim.cmd.QdqAnalyze()
await("a diagnostic", function()
  return vim.diagnostic.get(0)[1]
end)
seen.diagnostics = vim.diagnostic.get(0)
vim.diagnostic.jump({ count = 1 })
seen.hover = hover()
seen.hint = await("an inlay hint", function()
  return vim.lsp.inlay_hint.get({ bufnr = 0 })[1]
end).inlay_hint.label

vim.ui.select = function(items, _, choose)
  seen.fix = items[1].action.title
  choose(items[1])
end
vim.lsp.buf.code_action()
await("the fix", function()
  return vim.bo[vim.fn.bufnr("quantize.py")].modified
end)
vim.cmd.wall()
await("the diagnostic to clear", function()
  return #vim.diagnostic.get(0) == 0
end)
seen.diagnostics_after_fix = vim.diagnostic.get()

vim.ui.open = function(path)
  seen.report = path
end
vim.cmd.QdqReport()
await("the report", function()
  return seen.report
end)
seen.report = table.concat(vim.fn.readfile(seen.report, "", 1))

local notify = vim.notify
vim.notify = function(message)
  seen.fix_message = message:match("^.*The whole result.*$")
end
vim.cmd.QdqFix(31)
await("the result of the fix command", function()
  return seen.fix_message
end)
vim.notify = notify
seen.is_edited_by_command = vim.bo[vim.fn.bufnr("quantize.py")].modified
vim.cmd.QdqOutput()
seen.output = text_of(0)
vim.cmd.close()

vim.cmd.edit("library.py")
await_server()
vim.cmd.QdqAnalyze()
await("the results for a library's model", function()
  return vim.lsp.inlay_hint.get({ bufnr = 0 })[1]
end)
vim.cmd.QdqOutline()
await("the outline", function()
  return vim.bo.filetype == "qdqlint"
end)
await_server()
seen.outline = text_of(0)
vim.fn.search("Linear")
seen.outline_hover = hover()

io.stdout:write(vim.json.encode(seen))
