//! Chat messages fit their limits and mention nobody.

use lakegate_state::pipeline::Message;

use crate::*;

#[test]
fn any_text_stays_text_and_leaves_room_for_the_way_out() {
    let mut random = fastrand::Rng::with_seed(7);
    let special_strings =
        ["<!channel>", "<@U1>", "@everyone", "[x](https://example.com)", "&", "*", "`", "😀", "\n", "row "];
    for _ in 0..200 {
        let mut text = |max_count: usize| {
            (0..random.usize(..max_count)).map(|_| *random.choice(&special_strings).unwrap()).collect::<String>()
        };
        let links = vec![("Execution".into(), "https://example.com/run?a=1".into())];
        let message = Message { title: text(200), body: text(3000), advice: "lakegate retry p".into(), links };

        let slack = lakegate_notify::build_slack_payload(&message)["text"].as_str().unwrap().to_owned();
        assert!(slack.encode_utf16().count() <= 4000 && slack.matches('<').count() == 1, "{slack}");
        let discord = lakegate_notify::build_discord_payload(&message);
        let content = discord["content"].as_str().unwrap();
        assert!(content.encode_utf16().count() <= 2000 && !content.contains("[x]"), "{content}");
        assert_eq!(discord["allowed_mentions"]["parse"], serde_json::json!([]));
        let (subject, email) = lakegate_notify::build_email(&message);
        assert!(subject.len() < 100 && !subject.contains('\n'));
        for sent in [&slack, content, &email] {
            assert_contains(sent, &["lakegate retry p", "https://example.com/run?a=1"]);
        }
    }
}
