// Names from the user's code must stay text wherever VS Code shows them.

/** In a notification, `[a](command:b)` would be a link that runs `b`. */
export function withoutLinks(text: string): string {
  return text.replaceAll("](", "] (");
}

/** In a label, `$(name)` would be an icon. */
export function withoutIcons(text: string): string {
  return text.replaceAll("$(", "\\$(");
}
