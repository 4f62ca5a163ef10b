//! The day or hour that a run is for.

use jiff::{
    SignedDuration, Timestamp,
    civil::{Date, DateTime},
    tz::TimeZone,
};
use serde::{Deserialize, Serialize};

use lakegate_core::{
    Error, Result,
    value::{Value, Values},
};

use crate::{
    file::Covers,
    schedule::{Ticker, parse_time_zone},
};

const HOUR: SignedDuration = SignedDuration::from_hours(1);

/// The day or hour that a run is for: `start` is inclusive and `end` exclusive.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Period {
    pub date: Date,
    pub start: Timestamp,
    pub end: Timestamp,
    /// The tick that the run belongs to, if any.
    pub tick: Option<Timestamp>,
}

impl Period {
    /// Whether it is an hour rather than a day.
    pub fn is_hour(&self) -> bool {
        self.end.duration_since(self.start) <= HOUR
    }

    /// Formats it as a value of `--date`.
    pub fn format_label(&self) -> String {
        if self.is_hour() { self.start.strftime("%Y-%m-%dT%H:%MZ").to_string() } else { self.date.to_string() }
    }
}

/// How a pipeline maps time to periods. An `after` pipeline has that of the first one it follows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Calendar {
    pub timezone: String,
    pub covers: Covers,
    pub cron: Option<String>,
}

impl Calendar {
    /// Resolves the time zone's name.
    pub fn get_zone(&self) -> Result<TimeZone> {
        parse_time_zone(&self.timezone)
    }

    /// Parses the cron expression, if there is one.
    pub fn build_ticker(&self) -> Result<Option<Ticker>> {
        self.cron.as_ref().map(|cron| Ticker::new(cron, self.get_zone()?)).transpose()
    }

    /// The period of a run that starts at `time` without a tick.
    pub fn find_period_at(&self, time: Timestamp) -> Result<Period> {
        self.find_covered_period(time, time.to_zoned_datetime(self.get_zone()?).date())
    }

    /// The period of the run for `tick`.
    pub fn find_tick_period(&self, ticker: &Ticker, tick: Timestamp) -> Result<Period> {
        Ok(Period { tick: Some(tick), ..self.find_covered_period(tick, ticker.find_scheduled_date(tick))? })
    }

    /// The period that a user names, with the tick that covers it if that has passed.
    pub fn parse_period(&self, text: &str, now: Timestamp) -> Result<Period> {
        let text = text.trim();
        let period = if self.covers.is_hourly() {
            let local =
                || text.parse::<DateTime>().ok()?.to_zoned_datetime(self.get_zone().ok()?).ok().map(|t| t.timestamp());
            let time = text.parse::<Timestamp>().ok().or_else(local).filter(|_| text.len() > "2000-01-01".len());
            self.build_hour_period(time.ok_or_else(|| {
                Error::invalid(format!("`{text}` is not an hour, and this pipeline runs by the hour"))
                    .with_fix("write it as 2027-01-31T15:00, in the pipeline's time zone or with an offset")
            })?)?
        } else {
            self.build_day_period(parse_date(text)?)?
        };
        let tick =
            self.list_tick_periods(period.start, period.end)?.into_iter().filter_map(|p| p.tick).rfind(|t| *t <= now);
        Ok(Period { tick, ..period })
    }

    /// The period that `--date` names, or without it that of a run at `now`.
    pub fn resolve_period(&self, date: Option<&str>, now: Timestamp) -> Result<Period> {
        date.map_or_else(|| self.find_period_at(now), |date| self.parse_period(date, now))
    }

    /// The template values `date`, `period.start` and `period.end`.
    pub fn build_period_values(&self, period: &Period) -> Result<Values> {
        let zone = self.get_zone()?;
        Ok(Values::from([
            ("date".into(), Value::Date(period.date)),
            ("period.start".into(), Value::Time(period.start.to_zoned_datetime(zone.clone()))),
            ("period.end".into(), Value::Time(period.end.to_zoned_datetime(zone))),
        ]))
    }

    /// Every period from the first day to the last: those that the schedule covers, or else every day or past hour.
    pub fn list_periods(&self, first: Date, last: Date, now: Timestamp) -> Result<Vec<Period>> {
        if self.cron.is_none() && self.covers.is_hourly() {
            let end = self.build_day_period(last)?.end;
            let starts = self.build_day_period(first)?.start.series(jiff::Span::new().hours(1));
            return starts
                .take_while(|start| *start < end.min(now))
                .map(|start| self.build_hour_period(start))
                .collect();
        }
        if self.cron.is_none() {
            return first
                .series(jiff::Span::new().days(1))
                .take_while(|day| *day <= last)
                .map(|day| self.build_day_period(day))
                .collect();
        }
        let mut periods =
            self.list_tick_periods(self.build_day_period(first)?.start, self.build_day_period(last)?.end)?;
        periods.retain(|period| period.tick <= Some(now));
        // Of several ticks for one period, the last has the most complete data.
        periods.reverse();
        periods.dedup_by_key(|period| period.start);
        periods.reverse();
        Ok(periods)
    }

    fn list_tick_periods(&self, start: Timestamp, end: Timestamp) -> Result<Vec<Period>> {
        let Some(ticker) = self.build_ticker()? else { return Ok(Vec::new()) };
        let ticks = ticker.list_ticks_after(start - HOUR).take_while(|tick| *tick < end + HOUR * 26);
        let mut periods = ticks.map(|tick| self.find_tick_period(&ticker, tick)).collect::<Result<Vec<_>>>()?;
        periods.retain(|period| (start..end).contains(&period.start));
        Ok(periods)
    }

    fn find_covered_period(&self, time: Timestamp, today: Date) -> Result<Period> {
        match self.covers {
            Covers::CurrentDay => self.build_day_period(today),
            Covers::PreviousDay => self.build_day_period(today.yesterday().map_err(Error::invalid)?),
            Covers::CurrentHour => self.build_hour_period(time),
            Covers::PreviousHour => self.build_hour_period(time - HOUR),
        }
    }

    fn build_day_period(&self, date: Date) -> Result<Period> {
        let zone = self.get_zone()?;
        let start_of =
            |day: Date| day.to_zoned_datetime(zone.clone()).map(|time| time.timestamp()).map_err(Error::invalid);
        Ok(Period {
            date,
            start: start_of(date)?,
            end: start_of(date.tomorrow().map_err(Error::invalid)?)?,
            tick: None,
        })
    }

    fn build_hour_period(&self, time: Timestamp) -> Result<Period> {
        let local = time.to_zoned_datetime(self.get_zone()?);
        let into_hour = i64::from(local.minute()) * 60 + i64::from(local.second());
        let start = Timestamp::from_second(time.as_second() - into_hour).map_err(Error::invalid)?;
        Ok(Period { date: local.date(), start, end: start + HOUR, tick: None })
    }
}

/// Parses `YYYY-MM-DD` with a year from 1900 to 8999.
pub fn parse_date(text: &str) -> Result<Date> {
    let date = Date::strptime("%Y-%m-%d", text.trim()).ok().filter(|date| (1900..9000).contains(&date.year()));
    date.ok_or_else(|| Error::invalid(format!("`{text}` is not a date")).with_fix("write it as 2027-01-31"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use jiff::civil::date;

    fn build_calendar(timezone: &str, covers: Covers, cron: Option<&str>) -> Calendar {
        Calendar { timezone: timezone.into(), covers, cron: cron.map(Into::into) }
    }

    fn parse_time(text: &str) -> Timestamp {
        text.parse().unwrap()
    }

    #[test]
    fn daylight_saving_neither_drops_nor_doubles_a_period() {
        let (first, last, now) = (
            jiff::civil::date(2026, 1, 1),
            jiff::civil::date(2026, 12, 31),
            "2030-01-01T00:00:00Z".parse::<Timestamp>().unwrap(),
        );
        // Santiago's clocks change at midnight, and Nuuk's gap ends there.
        for timezone in ["Europe/Paris", "America/Los_Angeles", "America/Santiago", "America/Nuuk"] {
            for (cron, covers, count) in [
                ("0 0 * * *", Covers::PreviousDay, 365),
                ("30 1 * * *", Covers::CurrentDay, 365),
                ("30 2 * * *", Covers::CurrentDay, 365),
                ("30 23 * * *", Covers::CurrentDay, 365),
                ("15 * * * *", Covers::PreviousHour, 8760),
            ] {
                let calendar = Calendar { timezone: timezone.into(), covers, cron: Some(cron.into()) };
                let periods = calendar.list_periods(first, last, now).unwrap();
                assert_eq!(periods.len(), count, "{cron} in {timezone}");
                assert!(periods.windows(2).all(|pair| pair[0].end == pair[1].start), "{cron} in {timezone}");
                let ticker = calendar.build_ticker().unwrap().unwrap();
                let ticks = || periods.iter().rev().map(|period| period.tick.unwrap());
                assert!(
                    ticker.list_ticks_until(ticks().next().unwrap()).take(count).eq(ticks()),
                    "{cron} in {timezone}, backwards"
                );
            }
        }
    }

    #[test]
    fn day_of_the_spring_transition_has_23_hours() {
        let period = build_calendar("Europe/Paris", Covers::PreviousDay, None)
            .find_period_at(parse_time("2026-03-29T22:30:00Z"))
            .unwrap();
        assert_eq!(period.format_label(), "2026-03-29");
        assert_eq!(period.end.duration_since(period.start), HOUR * 23);
    }

    #[test]
    fn hour_starts_on_the_local_hour() {
        let period = build_calendar("Asia/Kolkata", Covers::CurrentHour, None)
            .find_period_at(parse_time("2027-01-01T10:10:00Z"))
            .unwrap();
        assert_eq!(period.format_label(), "2027-01-01T09:30Z");
    }

    #[test]
    fn parsed_period_has_its_tick_only_once_that_has_passed() {
        let calendar = build_calendar("UTC", Covers::PreviousDay, Some("0 6 * * *"));
        let find_tick = |now| calendar.parse_period("2027-01-01", parse_time(now)).unwrap().tick;
        assert_eq!(find_tick("2027-01-02T05:59:59Z"), None);
        assert_eq!(find_tick("2027-01-02T06:00:00Z"), Some(parse_time("2027-01-02T06:00:00Z")));
    }

    #[test]
    fn hourly_period_needs_a_time_of_day() {
        let calendar = build_calendar("Europe/Paris", Covers::CurrentHour, None);
        assert!(calendar.parse_period("2027-01-31", Timestamp::MAX).is_err());
        assert_eq!(
            calendar.parse_period("2027-01-31T15:20", Timestamp::MAX).unwrap().format_label(),
            "2027-01-31T14:00Z"
        );
    }

    #[test]
    fn backfill_lists_scheduled_days_with_their_last_tick() {
        let calendar = build_calendar("UTC", Covers::CurrentDay, Some("0 6,18 * * MON-FRI"));
        let periods = calendar.list_periods(date(2027, 1, 8), date(2027, 1, 11), Timestamp::MAX).unwrap();
        let ticks: Vec<_> = periods.iter().map(|period| period.tick.unwrap().to_string()).collect();
        assert_eq!(ticks, ["2027-01-08T18:00:00Z", "2027-01-11T18:00:00Z"]);
    }

    #[test]
    fn backfill_without_a_schedule_lists_the_hours_that_have_begun() {
        let (calendar, day) = (build_calendar("Europe/Paris", Covers::CurrentHour, None), date(2026, 10, 25));
        assert_eq!(calendar.list_periods(day, day, Timestamp::MAX).unwrap().len(), 25);
        assert_eq!(calendar.list_periods(day, day, parse_time("2026-10-24T23:30:00Z")).unwrap().len(), 2);
    }

    #[test]
    fn date_must_exist_and_be_in_range() {
        assert_eq!(parse_date(" 2028-02-29 ").unwrap(), date(2028, 2, 29));
        for text in ["2027-02-29", "31/01/2027", "0027-01-31"] {
            assert!(parse_date(text).is_err(), "{text}");
        }
    }
}
