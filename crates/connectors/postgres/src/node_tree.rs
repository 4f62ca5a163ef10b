//! Parses `pg_node_tree` text, the form in which Postgres stores a view's analyzed query.

use std::iter::Peekable;

/// `{KIND :field value …}`, `(item …)` or a single token.
#[derive(Debug, PartialEq)]
pub enum Node<'a> {
    Struct { kind: &'a str, fields: Vec<(&'a str, Node<'a>)> },
    List(Vec<Node<'a>>),
    Token(&'a str),
}

static ABSENT: Node = Node::Token("<>");

impl<'a> Node<'a> {
    /// Parses the text of a `pg_node_tree`.
    pub fn parse(text: &'a str) -> Option<Self> {
        parse_node(&mut tokenize_tree(text).peekable())
    }

    /// The node's type name.
    pub fn kind(&self) -> &str {
        if let Self::Struct { kind, .. } = self { kind } else { "" }
    }

    /// The value of the field `name`, or the empty value `<>`.
    pub fn get(&self, name: &str) -> &Self {
        let Self::Struct { fields, .. } = self else { return &ABSENT };
        fields.iter().find(|(field, _)| *field == name).map_or(&ABSENT, |(_, value)| value)
    }

    /// Whether the field `name` is neither empty nor `false`.
    pub fn is_set(&self, name: &str) -> bool {
        !matches!(self.get(name), Self::Token("<>" | "false"))
    }

    /// The numeric field `name`.
    pub fn get_number(&self, name: &str) -> Option<u32> {
        if let Self::Token(text) = self.get(name) { text.parse().ok() } else { None }
    }

    /// The elements of a list.
    pub fn items(&self) -> &[Self] {
        if let Self::List(items) = self { items } else { &[] }
    }

    /// This node and every node below it.
    pub fn list_descendants(&self) -> Vec<&Self> {
        let mut nodes = vec![self];
        let mut index = 0;
        while let Some(node) = nodes.get(index) {
            match node {
                Self::Struct { fields, .. } => {
                    nodes.extend(fields.iter().map(|(_, value)| value).filter(|value| !matches!(value, Self::Token(_))))
                }
                Self::List(items) => nodes.extend(items),
                Self::Token(_) => {}
            }
            index += 1;
        }
        nodes
    }
}

/// Brackets are tokens of their own, and a backslash escapes the next character.
fn tokenize_tree(mut text: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        text = text.trim_start_matches([' ', '\n', '\t']);
        let mut is_escaped = false;
        let is_delimiter = |c: char| {
            let is_delimiter = !is_escaped && " \n\t(){}".contains(c);
            is_escaped = !is_escaped && c == '\\';
            is_delimiter
        };
        let (token, rest) = text.split_at_checked(text.find(is_delimiter).unwrap_or(text.len()).max(1))?;
        text = rest;
        Some(token)
    })
}

fn parse_node<'a>(tokens: &mut Peekable<impl Iterator<Item = &'a str>>) -> Option<Node<'a>> {
    Some(match tokens.next()? {
        "(" => {
            let mut items = Vec::new();
            while tokens.next_if_eq(&")").is_none() {
                items.push(parse_node(tokens)?);
            }
            Node::List(items)
        }
        "{" => {
            let (kind, mut fields) = (tokens.next()?, Vec::new());
            while tokens.next_if_eq(&"}").is_none() {
                // A constant's bytes follow its length as further tokens.
                if let Some(name) = tokens.next()?.strip_prefix(':') {
                    fields.push((name, parse_node(tokens)?));
                }
            }
            Node::Struct { kind, fields }
        }
        token => Node::Token(token),
    })
}

#[cfg(test)]
mod tests {
    use super::Node;

    #[test]
    fn parses_fields_lists_and_constants() {
        let tree =
            Node::parse("({OPEXPR :opfuncid 147 :args ({CONST :constvalue 4 [ 1 0 0 0 ]} <>) :retset false})").unwrap();
        let operator = &tree.items()[0];
        assert_eq!((operator.kind(), operator.get_number("opfuncid")), ("OPEXPR", Some(147)));
        assert!(operator.is_set("args") && !operator.is_set("retset") && !operator.is_set("missing"));
        assert_eq!(tree.list_descendants().iter().filter(|node| node.kind() == "CONST").count(), 1);
    }

    #[test]
    fn a_name_cannot_pose_as_syntax() {
        let tree = Node::parse(r"{TARGETENTRY :resname :a\ \}\(b :resno 2}").unwrap();
        assert_eq!(tree.get_number("resno"), Some(2));
    }

    #[test]
    fn rejects_truncated_text() {
        assert_eq!(Node::parse("({QUERY :rtable ("), None);
    }
}
