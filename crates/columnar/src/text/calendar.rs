//! ISO 8601 for any day that Postgres holds. The date libraries stop at year 9999 or 262,143; Postgres at 5,874,897.

use std::io::Write;

const MICROS_PER_DAY: i64 = 86_400_000_000;

fn write_two_digits(number: i64, out: &mut Vec<u8>) {
    out.extend([b'0' + (number / 10) as u8, b'0' + (number % 10) as u8]);
}

/// Days since 1970. 1 BC is year 0, and a year outside 0 to 9999 has a sign.
pub fn write_date(days: i64, out: &mut Vec<u8>) {
    // Counted from 1 March of year 0, a leap day falls at the end of its year and 400 years repeat exactly.
    let days = days + 719_468;
    let (cycle, day_of_cycle) = (days.div_euclid(146_097), days.rem_euclid(146_097));
    let year_of_cycle = (day_of_cycle - day_of_cycle / 1460 + day_of_cycle / 36_524 - day_of_cycle / 146_096) / 365;
    let day_of_year = day_of_cycle - (365 * year_of_cycle + year_of_cycle / 4 - year_of_cycle / 100);
    let months_since_march = (5 * day_of_year + 2) / 153;
    let month = (months_since_march + 2) % 12 + 1;
    let year = cycle * 400 + year_of_cycle + i64::from(month <= 2);
    if (0..=9999).contains(&year) {
        write_two_digits(year / 100, out);
        write_two_digits(year % 100, out);
    } else {
        let _ = write!(out, "{year:+05}");
    }
    out.push(b'-');
    write_two_digits(month, out);
    out.push(b'-');
    write_two_digits(day_of_year - (153 * months_since_march + 2) / 5 + 1, out);
}

/// Microseconds since 1970, always with six decimals.
pub fn write_timestamp(micros: i64, is_instant: bool, out: &mut Vec<u8>) {
    write_date(micros.div_euclid(MICROS_PER_DAY), out);
    let of_day = micros.rem_euclid(MICROS_PER_DAY);
    let (seconds, fraction) = (of_day / 1_000_000, of_day % 1_000_000);
    for (mark, number) in
        [(b'T', seconds / 3600), (b':', seconds / 60 % 60), (b':', seconds % 60), (b'.', fraction / 10_000)]
    {
        out.push(mark);
        write_two_digits(number, out);
    }
    write_two_digits(fraction / 100 % 100, out);
    write_two_digits(fraction % 100, out);
    out.extend(is_instant.then_some(b'Z'));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn format_date(days: i64) -> String {
        let mut out = Vec::new();
        write_date(days, &mut out);
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn leap_days_follow_the_gregorian_calendar() {
        assert_eq!([0, 11_016, 11_017].map(format_date), ["1970-01-01", "2000-02-29", "2000-03-01"]);
        assert_eq!([-25_509, -25_508].map(format_date), ["1900-02-28", "1900-03-01"]);
    }

    #[test]
    fn years_outside_four_digits_have_a_sign() {
        assert_eq!([2_932_896, 2_932_897].map(format_date), ["9999-12-31", "+10000-01-01"]);
        assert_eq!([-719_528, -719_529].map(format_date), ["0000-01-01", "-0001-12-31"]);
    }

    #[test]
    fn timestamp_has_six_decimals_and_only_an_instant_has_a_zone() {
        for (micros, is_instant, expected) in
            [(-1, true, "1969-12-31T23:59:59.999999Z"), (3_723_000_450, false, "1970-01-01T01:02:03.000450")]
        {
            let mut out = Vec::new();
            write_timestamp(micros, is_instant, &mut out);
            assert_eq!(out, expected.as_bytes());
        }
    }
}
