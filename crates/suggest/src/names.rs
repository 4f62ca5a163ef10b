//! What the English words in a column's name imply about its values.

/// As the last word, these name a closed set, whatever precedes them: `customer_type` is no customer.
const CATEGORY_WORDS: &str = "category channel class currency flag gender grade kind level method mode plan priority \
    rating role segment severity sex stage state status tier type unit";
const IDENTIFIER_WORDS: &str = "email guid id identifier key no nr number pk ref reference sku uid uuid";
const PERIOD_WORDS: &str = "at batch cohort date day dt hour minute month partition period quarter release run season \
    sprint time timestamp version week weekday year";
/// People, other named entities, free text and secrets.
const ENTITY_WORDS: &str = "\
    access account actor address agent approver assignee author brand buyer by campaign card city client comment \
    company contact coupon creator customer description employee file first host iban ip last license login manager \
    member merchant message note notes organization otp owner path patient person pin product project promo \
    recipient rep reviewer salt seller sender shop ssn store street supplier tenant text title url user vendor zip";
/// These also count inside a word, as in `username` and `apikey`.
const SENSITIVE_PARTS: &str =
    "apikey auth cookie credential hash mail name passcode passphrase passw phone pwd secret session signature token";
/// Special categories of personal data. Even the set of their values is private, so `_type` or `_status` is no exemption.
const SPECIAL_CATEGORY_WORDS: &str = "arrest arrests belief beliefs blood cancer caste church covid crime crimes dna drug \
    drugs faith gay gene hiv icd mental parole party race races sect smoker smoking tribe union vote voting";
/// These also count inside a word, as in `ethnicity` and `bloodtype`.
const SPECIAL_CATEGORY_PARTS: &str = "allerg ancestry asylum biometric bloodgroup bloodtype citizenship clinical \
    convict criminal diabet diagnos disabilit disease disorder ethnic felony genetic genotype health illness immigra \
    injur lgbt medica nationality offence offense orientation politic pregnan prescription psychiatr racial religio \
    sexual symptom therap tradeunion transgender treatment unionmember vaccin";
const SIGNED_WORDS: &str = "adjustment alt altitude balance celsius change correlation delay delta deviation diff \
    difference drift elevation error fahrenheit gain growth lat latitude lng lon long longitude margin net offset pnl \
    profit residual sentiment temp temperature tz zscore";

/// The words of a name, in lower case. Punctuation, digits and a change to upper case separate them.
pub struct Words(Vec<String>);

impl Words {
    /// Splits `name`.
    pub fn new(name: &str) -> Self {
        let (mut text, mut follows_lowercase) = (String::new(), false);
        for character in name.chars() {
            if !character.is_alphabetic() || (follows_lowercase && character.is_uppercase()) {
                text.push(' ');
            }
            text.extend(character.to_lowercase().filter(|character| character.is_alphabetic()));
            follows_lowercase = character.is_lowercase();
        }
        Self(text.split_whitespace().map(String::from).collect())
    }

    fn ends_with_any(&self, list: &str) -> bool {
        self.0.last().is_some_and(|last| list.split(' ').any(|word| word == last))
    }

    fn contains_any(&self, list: &str) -> bool {
        list.split(' ').any(|word| self.0.iter().any(|own| own == word))
    }

    fn contains_any_part(&self, list: &str) -> bool {
        list.split(' ').any(|part| self.0.iter().any(|word| word.contains(part)))
    }

    /// Whether it names a closed set, as `status` and `payment_type` do.
    pub fn is_category(&self) -> bool {
        self.ends_with_any(CATEGORY_WORDS)
            || matches!(self.0.as_slice(), [first, .., last] if (first == "is" || first == "has") && last != "id")
    }

    /// Whether it names an identifier, of this table's rows or of another's.
    pub fn is_identifier(&self) -> bool {
        self.ends_with_any(IDENTIFIER_WORDS)
    }

    /// Whether it names the identifier of a row of `table`: `id`, or `order_id` in `orders`.
    pub fn is_identifier_of(&self, table: &str) -> bool {
        let stem = self.0.split_last().map(|(_, stem)| stem.concat()).unwrap_or_default();
        let plurals = [format!("{stem}s"), format!("{stem}es"), format!("{}ies", stem.trim_end_matches('y'))];
        let table = Self::new(table).0.concat();
        self.ends_with_any("guid id pk uuid") && (stem.is_empty() || stem == table || plurals.contains(&table))
    }

    /// Whether it names an identifier, a period, a person, free text, a secret or a special category of personal
    /// data, whose values are never printed.
    pub fn is_private_or_open(&self) -> bool {
        if self.contains_any(SPECIAL_CATEGORY_WORDS) || self.contains_any_part(SPECIAL_CATEGORY_PARTS) {
            return true;
        }
        let has_sensitive_part = self.contains_any_part(SENSITIVE_PARTS);
        !self.is_category()
            && (has_sensitive_part
                || [IDENTIFIER_WORDS, PERIOD_WORDS, ENTITY_WORDS].iter().any(|list| self.contains_any(list)))
    }

    /// Whether it names a quantity for which a negative value is ordinary.
    pub fn is_signed(&self) -> bool {
        self.contains_any(SIGNED_WORDS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn name_splits_at_punctuation_digits_and_case() {
        assert_eq!(Words::new("customerID_2nd Größe").0, ["customer", "id", "nd", "größe"]);
    }

    #[test]
    fn last_word_decides_between_category_and_private() {
        for name in ["customer_type", "emailStatus", "origin", "is_first"] {
            assert!(!Words::new(name).is_private_or_open(), "{name}");
        }
        for name in ["type_id", "plan_name", "APIKEY", "created_by", "app_version", "userpassword"] {
            assert!(Words::new(name).is_private_or_open(), "{name}");
        }
    }

    #[test]
    fn own_identifier_is_named_after_its_table() {
        for (name, table) in [("ID", "t"), ("order_id", "orders"), ("categoryId", "Categories"), ("a_b_id", "a_b")] {
            assert!(Words::new(name).is_identifier_of(table), "{name}");
        }
        for (name, table) in [("order_id", "order_lines"), ("paid", "t"), ("", "t")] {
            assert!(!Words::new(name).is_identifier_of(table), "{name}");
        }
    }
}
