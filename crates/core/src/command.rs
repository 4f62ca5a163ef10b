//! The `lakegate` commands that messages quote.

/// Commands that act on no deployment.
const LOCAL_COMMANDS: [&str; 5] = ["init", "dev", "schema", "export", "completions"];

/// `text` with `--env environment` in each `lakegate` command between backticks that names no deployment yet.
pub fn add_environment(text: &str, environment: Option<&str>) -> String {
    let Some(environment) = environment else { return text.into() };
    // Splitting at the opening backtick also works after an unpaired one in a name or in an engine's message.
    let mut parts = text.split("`lakegate ");
    let mut result = String::from(parts.next().unwrap_or_default());
    for part in parts {
        result += "`lakegate ";
        match part.split_once('`') {
            Some((arguments, rest)) if lacks_environment(arguments) => {
                result += &format!("{arguments} --env {environment}`{rest}");
            }
            _ => result += part,
        }
    }
    result
}

fn lacks_environment(arguments: &str) -> bool {
    let mut words = arguments.split(' ');
    words.next().is_some_and(|verb| !LOCAL_COMMANDS.contains(&verb))
        && !words.any(|word| matches!(word, "--env" | "--deployment"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_quoted_command_gets_the_environment_once() {
        let text =
            add_environment("a ` b: `lakegate retry p/1 --from x`, or `lakegate doctor`; `accept`", Some("prod"));
        assert_eq!(text, "a ` b: `lakegate retry p/1 --from x --env prod`, or `lakegate doctor --env prod`; `accept`");
        assert_eq!(add_environment(&text, Some("prod")), text);
    }

    #[test]
    fn other_text_is_unchanged() {
        for text in ["`lakegate init`", "`lakegate_xid`", "`lakegate status --deployment shop`", "`lakegate ret…"] {
            assert_eq!(add_environment(text, Some("prod")), text);
        }
        assert_eq!(add_environment("`lakegate status`", None), "`lakegate status`");
    }
}
